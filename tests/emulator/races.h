// Finds a read and a write of one byte of shared memory, by two threads, with no barrier between them.
// Two writes pass: kernels often let several threads store the same value.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Who made an access, and after which barriers.
struct Moment {
  uint32_t phase;  // new for each block, and after each `sync_block`
  uint16_t warp_syncs;
  uint16_t thread;

  bool races_with(Moment earlier) const {
    if (earlier.phase != phase || earlier.thread == thread) return false;
    return earlier.thread / 32 != thread / 32 || earlier.warp_syncs == warp_syncs;
  }
};

template <size_t kBytes>
class RaceDetector {
 public:
  // Each returns the access that this one races with, or null.
  const Moment* read(size_t offset, size_t bytes, Moment now) {
    for (History* byte = history_ + offset; bytes--; ++byte) {
      if (now.races_with(byte->write)) return &byte->write;
      if (byte->first_read.phase != now.phase) byte->first_read = now;
      byte->last_read = now;
    }
    return nullptr;
  }

  const Moment* write(size_t offset, size_t bytes, Moment now) {
    for (History* byte = history_ + offset; bytes--; ++byte) {
      if (now.races_with(byte->first_read)) return &byte->first_read;
      if (now.races_with(byte->last_read)) return &byte->last_read;
      byte->write = now;
    }
    return nullptr;
  }

 private:
  // Warps run one after another, so if several have read, the first reader and the last are in two of them.
  struct History {
    Moment write, first_read, last_read;
  };
  History history_[kBytes];
};

}  // namespace emulator
