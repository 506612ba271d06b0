// The threads and the scratch memory of one call from Python.
//
// The threads are PyTorch's own OpenMP team, since a second pool would fight it for the cores. A call is one parallel
// region. In it the calling thread runs the algorithm, and the others help with each `for_each` that they find. No step
// waits for a thread that has taken no work, so a thread that the system has put aside delays nothing but the return.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <new>

#include "simd.h"

namespace ws::cpu {

struct Threads {
  void (*parallel)(void (*function)(void*), void* argument, unsigned count, unsigned flags);  // GOMP_parallel
  int64_t count;
};

class Team {
 public:
  // Calls `algorithm(team)` on this thread. Returns whether there was memory enough for it.
  template <class Algorithm>
  static bool run(Threads threads, Algorithm algorithm) {
    Team team(threads.count);
    const pthread_t caller = pthread_self();
    bool succeeded = true;
    auto member = [&] {
      if (!pthread_equal(pthread_self(), caller)) return team.help();
      try {
        algorithm(team);
      } catch (const std::bad_alloc&) {
        succeeded = false;
      }
      team.unclaimed_.store(kDismissed, std::memory_order_release);
    };
    if (threads.count == 1) {
      member();
    } else {
      threads.parallel([](void* each) { (*static_cast<decltype(member)*>(each))(); }, &member, threads.count, 0);
    }
    return succeeded;
  }

  // Calls `task(i)` for each i under `count`, on any thread. A task may not use the team, nor make a `Buffer`.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    share(count, &task, [](const void* each, int64_t i) { (*static_cast<const Task*>(each))(i); });
  }

 private:
  using Call = void (*)(const void* task, int64_t i);
  static constexpr int64_t kDismissed = -1;

  explicit Team(int64_t size) : size_(size) {}

  __attribute__((noinline)) void share(int64_t count, const void* task, Call call) {
    if (count <= 1 || size_ == 1) {
      for (int64_t i = 0; i < count; ++i) call(task, i);
      return;
    }
    task_ = task, call_ = call, count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count, std::memory_order_release);
    work();
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

  // Guided self-scheduling: long runs of tasks first, which stream through memory, and short ones to end together.
  __attribute__((noinline)) void work() {
    for (int64_t left = unclaimed_.load(std::memory_order_relaxed); left > 0;) {
      const int64_t taken = ceil_div(left, 2 * size_);
      if (!unclaimed_.compare_exchange_weak(left, left - taken, std::memory_order_acquire)) continue;
      for (int64_t i = count_ - left; i < count_ - left + taken; ++i) call_(task_, i);
      unfinished_.fetch_sub(taken, std::memory_order_release);
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  void help() {
    while (unclaimed_.load(std::memory_order_relaxed) != kDismissed) {
      work();
      wait_until([&] { return unclaimed_.load(std::memory_order_relaxed) != 0; });
    }
  }

  // Spins for some microseconds, which is the usual wait, and then lets whoever needs the core have it.
  template <class Condition>
  static void wait_until(Condition condition) {
    for (int spins = 0; !condition(); spins = min(spins + 1, kSpins)) {
      if (spins == kSpins) sched_yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
  }

  static constexpr int kSpins = 1000;
  const int64_t size_;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  int64_t count_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_{0};
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
};

// Scratch memory, taken and given back in the order of a stack. Its thread keeps it for the next call, because touching
// fresh pages would take a tenth of a prefill.
class Scratch {
 public:
  __attribute__((noinline)) static void* take(size_t bytes) {
    Block& block = mine().blocks_[mine().depth_];
    if (bytes > block.bytes) {
      block.release();
      block.data = operator new(bytes, std::align_val_t{kCacheLine});
      block.bytes = bytes;
    }
    ++mine().depth_;
    return block.data;
  }
  __attribute__((noinline)) static void give_back() { --mine().depth_; }

 private:
  struct Block {
    void* data = nullptr;
    size_t bytes = 0;

    void release() { operator delete(std::exchange(data, nullptr), std::align_val_t{kCacheLine}), bytes = 0; }
    ~Block() { release(); }
  };

  static Scratch& mine() {
    static thread_local Scratch scratch;
    return scratch;
  }

  Block blocks_[32];  // twice the deepest nesting
  int depth_ = 0;
};

// An uninitialised array in scratch memory.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(Scratch::take(count * sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { Scratch::give_back(); }
  operator T*() const { return data_; }

 private:
  T* const data_;
};

}  // namespace ws::cpu
