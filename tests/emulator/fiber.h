// A call stack that can be set aside and resumed. Every shuffle switches 64 times, so x86-64 has a switch of
// its own: `swapcontext` makes a system call.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(WS_PORTABLE_FIBERS)

namespace emulator {

class Fiber {
 public:
  // `body` must not return.
  void start(void (*body)(), char* stack, size_t bytes) {
    resume_at_ = reinterpret_cast<void*>(body);
    stack_ = stack + bytes - sizeof(void*);  // aligned as after a call
  }

  // Declaring every register lost leaves it to the compiler to save those that matter.
  [[gnu::noinline, gnu::noipa]] void switch_to(Fiber& next) {
    Fiber *from = this, *to = &next;
    asm volatile(
        "lea 1f(%%rip), %%rax\n"
        "mov %%rax, 0(%0)\n"
        "mov %%rsp, 8(%0)\n"
        "mov %%rbp, 16(%0)\n"
        "mov 8(%1), %%rsp\n"
        "mov 16(%1), %%rbp\n"
        "jmp *0(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "r12", "r13", "r14", "r15", "memory", "cc");  // callers expect to lose the rest
  }

 private:
  void *resume_at_, *stack_, *frame_;
};

}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {

class Fiber {
 public:
  void start(void (*body)(), char* stack, size_t bytes) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    makecontext(&context_, body, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

}  // namespace emulator

#endif
