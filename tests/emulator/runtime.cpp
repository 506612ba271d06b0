// Runs a launch on the CPU, and stops it at the first thing that a GPU would punish.
//
// Blocks run one after another and threads are fibers. A warp runs as far ahead as it can, to the next
// barrier, and each lane to the next warp operation; all in a shuffled order. Kernels are compiled with
// the sanitizers' instrumentation, whose hooks are defined here, so every load and store is checked.
#include "runtime.h"

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "fiber.h"
#include "races.h"

#define CALLER __builtin_return_address(0)

namespace emulator {

// Both are mirrored in gpu.py.
struct SharedAccess {
  const void* code;
  uint32_t phase, offset, bytes;
  uint16_t thread, write;
};

struct Launch {
  const Image* image;
  void** arguments;
  const Range* tensors;
  unsigned tensor_count;
  Dim3 grid;
  unsigned threads, shared_bytes;
  uint64_t seed;
  SharedAccess* accesses;  // a record of them, if not null
  size_t access_room, access_count;
  const void* failed_at;
  char failure[512];
};

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxShared = 256 << 10;
constexpr size_t kStackBytes = (256 << 10) + 320;  // not a power of two, or all would share their cache sets
constexpr int kPoison = 0xff;                      // NaN in every float format

const char kFinished[] = "the kernel's end";
const char kSyncBlock[] = "sync_block";
const char kSyncWarp[] = "sync_warp";
const char kBarrier[] = "a barrier";  // any of those in asynchronous.cpp

struct Thread {
  Fiber fiber;
  const char* stopped_at;  // the name of an operation, or null once the thread may go on
  const void* code;        // the address of that call
  void* offer;
  const uint32_t* watched;  // at a barrier, the thread waits for this to differ from `unchanged`
  uint32_t unchanged, fences;
  int line;
  uint16_t index, warp_syncs;
  bool has_inputs;
};

struct Warp {
  uint32_t epoch;
  Clock seen;
};

Launch* launch;
Dim3 block;
uint32_t phase, first_phase;  // of this block
Warp warps[kMaxThreads / kWarp];
Fiber scheduler;
Thread threads[kMaxThreads];
Thread* running;
void* offers[kWarp];
void* const* gathered;  // `offers`, until one lane has taken them
alignas(64) char stacks[kMaxThreads][kStackBytes];
alignas(1024) char shared_space[kMaxShared + 1024];
char* const dynamic_memory = shared_space + 16;  // as badly aligned as it may be
RaceDetector<kMaxShared> static_races, dynamic_races;

// ---- Failure

void describe(const void* code, const char* format, va_list values) {
  char what[400];
  vsnprintf(what, sizeof what, format, values);
  snprintf(launch->failure, sizeof launch->failure, "block (%u, %u, %u), thread %u: %s", block.x, block.y, block.z,
           running->index, what);
  launch->failed_at = code;
}

[[noreturn, gnu::format(printf, 2, 3)]] void fail_at(const void* code, const char* format, ...) {
  va_list values;
  va_start(values, format);
  describe(code, format, values);
  va_end(values);
  running->fiber.switch_to(scheduler);
  abort();
}

// The scheduler's own way to fail. It returns false.
[[gnu::format(printf, 2, 3)]] bool blame(Thread& thread, const char* format, ...) {
  running = &thread;
  va_list values;
  va_start(values, format);
  describe(thread.code, format, values);
  va_end(values);
  return false;
}

// ---- Memory

enum Access { kRead, kWrite, kAtomic };
const char* const kAccessNames[] = {"read", "write", "atomic"};

bool holds(Range range, const char* address, size_t bytes) {
  return address >= range.begin && address <= range.end && bytes <= size_t(range.end - address);
}

void check_global(const char* address, size_t bytes, Access access, const void* code) {
  for (unsigned i = 0; i < launch->tensor_count; ++i) {
    if (!holds(launch->tensors[i], address, bytes)) continue;
    if (access != kRead && !running->has_inputs) fail_at(code, "a write before pdl_wait_and_launch");
    return;
  }
  fail_at(code, "%s of %zu bytes at %p, outside the tensors passed and the block's shared memory", kAccessNames[access],
          bytes, address);
}

void check_shared(RaceDetector<kMaxShared>& races, size_t offset, size_t bytes, Access access, const void* code) {
  if (access == kAtomic) return;
  if (launch->accesses) {
    if (launch->access_count == launch->access_room) fail_at(code, "too many accesses to record");
    launch->accesses[launch->access_count++] = {code,           phase,           uint32_t(offset), uint32_t(bytes),
                                                running->index, access == kWrite};
  }
  const Warp& warp = warps[running->index / kWarp];
  const Moment now = {phase, warp.epoch, running->warp_syncs, running->index, running->fences};
  if (const Moment* other =
          access == kRead ? races.read(offset, bytes, now, warp.seen) : races.write(offset, bytes, now, warp.seen)) {
    fail_at(code, "a race in shared memory: no %s between this %s and thread %u's %s",
            other->thread / kWarp == now.thread / kWarp ? kSyncWarp : kSyncBlock, kAccessNames[access], other->thread,
            kAccessNames[access == kRead ? kWrite : kRead]);
  }
}

inline void check(const void* pointer, size_t bytes, Access access, const void* code) {
  const char* address = static_cast<const char*>(pointer);
  if (uintptr_t(address) - uintptr_t(stacks) < sizeof stacks) return;
  const Image& image = *launch->image;
  if (holds(image.static_shared, address, bytes)) {
    check_shared(static_races, address - image.static_shared.begin, bytes, access, code);
  } else if (holds({dynamic_memory, dynamic_memory + launch->shared_bytes}, address, bytes)) {
    check_shared(dynamic_races, address - dynamic_memory, bytes, access, code);
  } else if (access != kRead || !holds(image.constants, address, bytes)) {
    check_global(address, bytes, access, code);
  }
}

void check_alignment(const void* address, size_t alignment, const void* code) {
  if (uintptr_t(address) % alignment) fail_at(code, "%p is not aligned to %zu bytes", address, alignment);
}

// ---- Scheduling

// Visits 0 .. count - 1 from a random start, with a random stride.
class Order {
 public:
  explicit Order(uint64_t count) : count_(count), at_(random() % count), stride_(random() % count) {
    while (common_divisor(stride_, count) != 1) ++stride_;
  }
  uint64_t next() {
    at_ += stride_;
    return at_ >= count_ ? at_ -= count_ : at_;
  }

 private:
  static uint64_t common_divisor(uint64_t a, uint64_t b) { return b ? common_divisor(b, a % b) : a; }
  static uint64_t random() { return (launch->seed = launch->seed * 6364136223846793005 + 1) >> 33; }
  uint64_t count_, at_, stride_;
};

void stop(const char* operation, const void* code) {
  running->stopped_at = operation;
  running->code = code;
  running->fiber.switch_to(scheduler);
}

void run_thread() {
  launch->image->run(launch->arguments);
  if (!running->has_inputs) fail_at(nullptr, "the thread ended without calling pdl_wait_and_launch");
  stop(kFinished, nullptr);
}

bool may_go_on(const Thread& thread) {
  return !thread.stopped_at || (thread.stopped_at == kBarrier && *thread.watched != thread.unchanged);
}

// Runs until each lane has finished, or stands at a barrier or behind a lane that does. Like its callers, false after a
// failure.
bool run_warp(Thread* lanes, unsigned count) {
  Order order(count);
  while (true) {
    Thread* waiting = nullptr;
    bool blocked = false;
    for (unsigned i = 0; i < count; ++i) {
      running = lanes + order.next();
      if (may_go_on(*running)) scheduler.switch_to(running->fiber);
      if (*launch->failure) return false;
      blocked |= running->stopped_at == kBarrier;
      if (running->stopped_at != kFinished && running->stopped_at != kSyncBlock) waiting = running;
    }
    if (blocked || !waiting) return true;
    const char* operation = waiting->stopped_at;
    if (count < kWarp) return blame(*waiting, "%s in a warp of only %u lanes", operation, count);
    for (const Thread* lane = lanes; lane < lanes + kWarp; ++lane) {
      if (lane->stopped_at == operation || !strcmp(lane->stopped_at, operation)) continue;
      return blame(*waiting, "%s needs all 32 lanes, but thread %u is at %s", operation, lane->index, lane->stopped_at);
    }
    for (unsigned i = 0; i < kWarp; ++i) offers[i] = lanes[i].offer, lanes[i].stopped_at = nullptr;
    gathered = offers;
  }
}

// Runs until each thread has finished or stands at `sync_block`.
bool run_phase(unsigned count) {
  const unsigned warp_count = (count + kWarp - 1) / kWarp;
  while (true) {
    Order order(warp_count);
    for (unsigned i = 0; i < warp_count; ++i) {
      const unsigned first = order.next() * kWarp;
      if (!run_warp(threads + first, count - first < kWarp ? count - first : kWarp)) return false;
    }
    Thread* blocked = nullptr;
    bool moving = false;
    for (Thread* thread = threads; thread < threads + count; ++thread) {
      if (thread->stopped_at == kBarrier) blocked = thread, moving |= may_go_on(*thread);
    }
    if (!blocked) return true;
    if (!moving) return blame(*blocked, "a deadlock: nothing will end this wait at a barrier");
  }
}

// In asynchronous.cpp.
void start_asynchronous_work();
bool finish_asynchronous_work();

bool run_block() {
  const Range shared = launch->image->static_shared;
  memset(const_cast<char*>(shared.begin), kPoison, shared.end - shared.begin);
  memset(dynamic_memory, kPoison, launch->shared_bytes);
  const unsigned count = launch->threads;
  first_phase = phase + 1;
  memset(warps, 0, (count + kWarp - 1) / kWarp * sizeof(Warp));
  start_asynchronous_work();
  for (uint16_t i = 0; i < count; ++i) {
    threads[i] = {.index = i};
    threads[i].fiber.start(run_thread, stacks[i], kStackBytes);
  }
  while (true) {
    ++phase;
    if (!run_phase(count)) return false;
    Thread* waiting = nullptr;
    for (Thread* thread = threads; thread < threads + count; ++thread) {
      if (thread->stopped_at == kFinished) continue;
      if (waiting && waiting->line != thread->line) {
        return blame(*thread, "sync_block on line %d, while thread %u is at the one on line %d", thread->line,
                     waiting->index, waiting->line);
      }
      waiting = thread;
      thread->stopped_at = nullptr;
    }
    if (!waiting) return finish_asynchronous_work();
  }
}

}  // namespace

// ---- For kernels

Dim3 thread_index() { return {running->index, 0, 0}; }
Dim3 block_index() { return block; }
Dim3 block_size() { return {launch->threads, 1, 1}; }
Dim3 grid_size() { return launch->grid; }
void* dynamic_shared() { return dynamic_memory; }

void* const* meet_warp(const char* operation, void* offer) {
  running->offer = offer;
  stop(operation, __builtin_return_address(1));  // the kernel's, one call above the primitive's body
  void* const* taken = gathered;
  gathered = nullptr;
  return taken;
}

void sync_warp() {
  stop(kSyncWarp, CALLER);
  ++running->warp_syncs;
}

void sync_block(int line) {
  running->line = line;
  stop(kSyncBlock, CALLER);
}

void pdl_wait_and_launch() {
  if (running->has_inputs) fail_at(CALLER, "a second call of pdl_wait_and_launch");
  running->has_inputs = true;
}

void check_global_read(const void* address, size_t bytes, size_t alignment) {
  check_alignment(address, alignment, CALLER);
  if (bytes) check_global(static_cast<const char*>(address), bytes, kRead, CALLER);
}

void check_atomic(const void* address, size_t bytes) {
  check_alignment(address, bytes, CALLER);
  check(address, bytes, kAtomic, CALLER);
}

void fail(const char* format, ...) {
  char what[400];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  fail_at(CALLER, "%s", what);
}

#pragma GCC visibility push(default)
extern "C" {

// ---- For Python. One launch at a time; false if it failed.

bool emulator_run(Launch* request) {
  launch = request;
  const Dim3 grid = launch->grid;
  const uint64_t count = uint64_t{grid.x} * grid.y * grid.z;
  Order order(count);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t index = order.next();
    block = {unsigned(index % grid.x), unsigned(index / grid.x % grid.y), unsigned(index / grid.x / grid.y)};
    if (!run_block()) return false;
  }
  return true;
}

// ---- For the compiler's instrumentation

#define ACCESS_HOOKS(bytes)                                                        \
  void __tsan_read##bytes(void* address) { check(address, bytes, kRead, CALLER); } \
  void __tsan_write##bytes(void* address) { check(address, bytes, kWrite, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, kRead, CALLER); }
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, kWrite, CALLER); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(void*, void* address) {
  fail_at(CALLER, "%p is not aligned for the type read or written there", address);
}
void __ubsan_handle_out_of_bounds_abort(void*, long index) {
  fail_at(CALLER, "the index %d is outside its array", int(index));
}
void __ubsan_handle_divrem_overflow_abort(void*, void*, void*) { fail_at(CALLER, "a division by zero"); }
}
#pragma GCC visibility pop

}  // namespace emulator
