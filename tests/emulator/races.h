// Finds a read and a write of one byte of shared memory, by two threads, with no barrier between them.
// Two writes pass: kernels often let several threads store the same value.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// For each warp, how many of its epochs are known to be over.
struct Clock {
  uint32_t epochs[32];

  void join(const Clock& other) {
    for (int i = 0; i < 32; ++i) epochs[i] = epochs[i] < other.epochs[i] ? other.epochs[i] : epochs[i];
  }
};

// Who made an access, and after which barriers.
struct Moment {
  uint32_t phase;  // new for each block, and after each `sync_block`
  uint32_t epoch;  // new for a warp after each arrival of one of its lanes at any other barrier
  uint16_t warp_syncs;
  uint16_t thread;
  uint32_t fences;  // its calls of `fence_proxy_async`

  bool races_with(Moment earlier, const Clock& seen) const {
    if (earlier.phase != phase || earlier.thread == thread) return false;
    if (earlier.epoch < seen.epochs[earlier.thread / 32]) return false;
    return earlier.thread / 32 != thread / 32 || earlier.warp_syncs == warp_syncs;
  }
};

template <size_t kBytes>
class RaceDetector {
 public:
  // Each returns the access that this one races with, or null.
  const Moment* read(size_t offset, size_t bytes, Moment now, const Clock& seen) {
    for (History* byte = history_ + offset; bytes--; ++byte) {
      if (now.races_with(byte->write, seen)) return &byte->write;
      if (byte->first_read.phase != now.phase) byte->first_read = now;
      byte->last_read = now;
    }
    return nullptr;
  }

  const Moment* write(size_t offset, size_t bytes, Moment now, const Clock& seen) {
    for (History* byte = history_ + offset; bytes--; ++byte) {
      if (now.races_with(byte->first_read, seen)) return &byte->first_read;
      if (now.races_with(byte->last_read, seen)) return &byte->last_read;
      byte->write = now;
      byte->first_read.phase = 0;
    }
    return nullptr;
  }

  Moment& last_write(size_t offset) { return history_[offset].write; }

 private:
  // Warps run one after another, so if several have read, the first reader and the last are in two of them.
  struct History {
    Moment write, first_read, last_read;
  };
  History history_[kBytes];
};

}  // namespace emulator
