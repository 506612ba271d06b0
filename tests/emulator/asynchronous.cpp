// Compiled after runtime.cpp: copies, barriers and products that finish later than they start.
//
// Each finishes as late as it may. A copy's destination holds NaN until the wait, and a product's sums are made at the
// wait, so a kernel that does not wait gets a wrong answer. Races are checked at both ends.
#include "asynchronous.h"

#include <array>
#include <deque>
#include <map>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned kPiece = 16, kLine = 128;
constexpr uint32_t kNeedsNoFence = ~0u;

struct Copy {
  char* to;
  char data[kPiece];
};
using Copies = std::vector<Copy>;

// Work in groups, of which the last is still open.
template <class Item>
struct Groups {
  std::vector<Item> items;
  std::deque<size_t> ends;

  void commit() { ends.push_back(items.size()); }
  void clear() { items.clear(), ends.clear(); }

  template <class Finish>
  void wait(size_t pending, Finish finish) {
    if (ends.size() <= pending) return;
    ends.erase(ends.begin(), ends.end() - pending - 1);
    const size_t count = ends.front();
    ends.pop_front();
    for (size_t i = 0; i < count; ++i) finish(items[i]);
    items.erase(items.begin(), items.begin() + count);
    for (size_t& end : ends) end -= count;
  }
};

struct Barrier {
  long arrivals, missing, bytes;
  uint32_t phases, parity;
  Clock arrived, ended;
  Copies flying, landed;
};

using WarpProduct = std::array<Product, kWarp>;

Groups<Copy> copies[kMaxThreads];
Groups<WarpProduct> products[kMaxThreads / kWarp];
bool products_begun[kMaxThreads / kWarp];
std::map<const void*, Barrier> barriers;
Barrier numbered[16];

unsigned warp_index() { return running->index / kWarp; }

// ---- Copies

void require_shared(const void* pointer, size_t bytes, const void* code) {
  const char* address = static_cast<const char*>(pointer);
  if (holds(launch->image->static_shared, address, bytes)) return;
  if (holds({dynamic_memory, dynamic_memory + launch->shared_bytes}, address, bytes)) return;
  fail_at(code, "%zu bytes at %p are outside the block's shared memory", bytes, address);
}

Copy& start_copy(Copies& list, void* to, const void* code) {
  check_alignment(to, kPiece, code);
  require_shared(to, kPiece, code);
  check(to, kPiece, kWrite, code);
  memset(to, kPoison, kPiece);
  return list.emplace_back(Copy{static_cast<char*>(to), {}});
}

void hand_to(Barrier& barrier, Copies& list, const void* code) {
  for (const Copy& copy : list) {
    check(copy.to, kPiece, kWrite, code);
    if (size_t(copy.to - dynamic_memory) < kMaxShared) {
      dynamic_races.last_write(copy.to - dynamic_memory).fences = kNeedsNoFence;
    }
    barrier.flying.push_back(copy);
  }
}

// ---- Barriers

Barrier& barrier_at(const void* address, const void* code) {
  const auto found = barriers.find(address);
  if (found == barriers.end()) fail_at(code, "a barrier that was not started");
  check(address, 8, kRead, code);  // against its start
  return found->second;
}

// Tells the barrier of all that this warp has done and seen, and ends its phase if nothing is missing.
void release(Barrier& barrier) {
  Warp& warp = warps[warp_index()];
  barrier.arrived.join(warp.seen);
  barrier.arrived.epochs[warp_index()] = ++warp.epoch;
  if (barrier.missing || barrier.bytes) return;
  barrier.missing = barrier.arrivals;
  barrier.parity = ++barrier.phases % 2;
  barrier.ended = barrier.arrived;
  barrier.landed.insert(barrier.landed.end(), barrier.flying.begin(), barrier.flying.end());
  barrier.flying.clear();
}

void acquire(Barrier& barrier, const uint32_t& watched, uint32_t unchanged, const void* code) {
  running->watched = &watched;
  running->unchanged = unchanged;
  while (watched == unchanged) stop(kBarrier, code);
  warps[warp_index()].seen.join(barrier.ended);
  for (const Copy& copy : barrier.landed) memcpy(copy.to, copy.data, kPiece);
  barrier.landed.clear();
}

// ---- Products

char* permuted(size_t address) { return shared_space + (address ^ (address >> 3 & 0x70)); }

// Calls `visit(piece, row, term)` for each 16 bytes of some rows of an operand, as PTX lays them out.
template <class Visit>
void visit_operand(uint64_t descriptor, bool transposed, int first, int rows, int element_bytes, Visit visit) {
  const size_t start = (descriptor & 0x3fff) << 4;
  const size_t leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  if (descriptor >> 46 != 1 << 16) fail_at(running->code, "only the 128-byte permutation is emulated");
  if (start % (8 * kLine) > (transposed ? 0 : kLine - 32)) fail_at(running->code, "an operand starts inside a panel");
  for (int row = first; row < first + rows; row += transposed ? 8 : 1) {
    for (int i = 0; i < (transposed ? 16 : 2); ++i) {
      const size_t offset = transposed ? row / 64 * leading + row % 64 * 2 + i / 8 * stride + i % 8 * kLine
                                       : row / 8 * stride + row % 8 * kLine + i * kPiece;
      visit(permuted(start + offset), row - first, transposed ? i : i * kPiece / element_bytes);
    }
  }
}

void check_operand_piece(const char* piece) {
  require_shared(piece, kPiece, running->code);
  check(piece, kPiece, kRead, running->code);
  const Moment& write = dynamic_races.last_write(piece - dynamic_memory);
  if (write.phase >= first_phase && write.fences == threads[write.thread].fences) {
    fail_at(running->code, "a product reads what thread %u wrote, with no fence_proxy_async", write.thread);
  }
}

using Terms = float[32];

// With no `values` it only checks the reads.
void read_operand(const Product& product, bool b, Terms* values) {
  const bool transposed = b ? product.transposed_b : product.transposed_a;
  const int bytes = product.element_bytes;
  visit_operand(b ? product.b : product.a, transposed, b ? 0 : warp_index() % 4 * 16, b ? product.columns : 16, bytes,
                [&](const char* piece, int row, int term) {
                  check_operand_piece(piece);
                  for (unsigned i = 0; values && i < kPiece / bytes; ++i) {
                    unsigned bits = 0;
                    memcpy(&bits, piece + i * bytes, bytes);
                    (transposed ? values[row + i][term] : values[row][term + i]) = product.widen(bits);
                  }
                });
}

void finish_product(const WarpProduct& lanes) {
  static Terms a[16], b[256];
  const Product& product = lanes[0];
  const int bytes = product.element_bytes, terms = 32 / bytes, held = 4 / bytes;
  read_operand(product, true, b);
  if (product.a) read_operand(product, false, a);
  for (unsigned lane = 0; !product.a && lane < kWarp; ++lane) {
    for (int i = 0; i < 4 * held; ++i) {
      const int word = i / held;
      a[lane / 4 + word % 2 * 8][word / 2 * terms / 2 + lane % 4 * held + i % held] =
          product.widen(lanes[lane].registers[word] >> i % held * 8 * bytes);
    }
  }
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < product.columns / 2; ++i) {
      const float *row = a[lane / 4 + i / 2 % 2 * 8], *column = b[i / 4 * 8 + lane % 4 * 2 + i % 2];
      double sum = product.add ? lanes[lane].sums[i] : 0;
      for (int term = 0; term < terms; ++term) sum += double{row[term]} * column[term];
      lanes[lane].sums[i] = sum;
    }
  }
}

void start_asynchronous_work() {
  for (unsigned i = 0; i < launch->threads; ++i) copies[i].clear();
  for (unsigned i = 0; i * kWarp < launch->threads; ++i) products[i].clear(), products_begun[i] = false;
  barriers.clear();
  for (Barrier& barrier : numbered) {
    if (barrier.arrivals) barrier = {};
  }
}

bool finish_asynchronous_work() {
  for (const auto& [address, barrier] : barriers) {
    if (barrier.flying.size() + barrier.landed.size()) return blame(threads[0], "a copy outlives its block");
  }
  for (unsigned i = 0; i * kWarp < launch->threads; ++i) {
    if (products[i].items.size()) return blame(threads[i * kWarp], "a product outlives its block");
  }
  return true;
}

}  // namespace

unsigned shared_address(const void* address) {
  const size_t offset = static_cast<const char*>(address) - shared_space;
  if (offset >= sizeof shared_space) fail_at(CALLER, "panels are emulated only in dynamic shared memory");
  return offset;
}

void check_shared_read(const void* address, size_t bytes) {
  check_alignment(address, bytes, CALLER);
  require_shared(address, bytes, CALLER);
  check(address, bytes, kRead, CALLER);
}

void cp_async(void* to, const void* from, bool present) {
  Copy& copy = start_copy(copies[running->index].items, to, CALLER);
  check_alignment(from, kPiece, CALLER);
  if (!present) return;
  check_global(static_cast<const char*>(from), kPiece, kRead, CALLER);
  memcpy(copy.data, from, kPiece);
}

void cp_async_commit() { copies[running->index].commit(); }

void cp_async_wait(int pending) {
  copies[running->index].wait(pending, [code = CALLER](const Copy& copy) {
    check(copy.to, kPiece, kWrite, code);
    memcpy(copy.to, copy.data, kPiece);
  });
}

void start_barrier(void* address, int arrivals) {
  check_alignment(address, 8, CALLER);
  require_shared(address, 8, CALLER);
  check(address, 8, kWrite, CALLER);
  barriers[address] = {.arrivals = arrivals, .missing = arrivals};
}

void arrive(void* address) {
  Barrier& barrier = barrier_at(address, CALLER);
  if (--barrier.missing < 0) fail_at(CALLER, "more arrivals than the barrier expects in a phase");
  release(barrier);
}

void expect_bytes(void* address, int bytes) { barrier_at(address, CALLER).bytes += bytes; }

void expect_cp_async(void* address) {
  hand_to(barrier_at(address, CALLER), copies[running->index].items, CALLER);
  copies[running->index].clear();
}

void wait_for_lap(void* address, int phase) {
  Barrier& barrier = barrier_at(address, CALLER);
  acquire(barrier, barrier.parity, phase & 1, CALLER);
}

void meet_some(int number, int count, bool wait) {
  if (number < 1 || number > 15 || count % kWarp) fail_at(CALLER, "barrier %d for %d threads", number, count);
  Barrier& barrier = numbered[number];
  if (barrier.missing == barrier.arrivals) barrier.missing = barrier.arrivals = count;
  if (barrier.arrivals != count) fail_at(CALLER, "barrier %d is for %ld threads", number, barrier.arrivals);
  const uint32_t phases = barrier.phases;
  barrier.missing -= 1;
  release(barrier);
  if (wait) acquire(barrier, barrier.phases, phases, CALLER);
}

void fence_proxy_async() { ++running->fences; }

void tma_load(void* to, const Map& map, const int* corner, int rank, void* address) {
  Barrier& barrier = barrier_at(address, CALLER);
  if (rank != map.rank) fail_at(CALLER, "%d coordinates for a map of %ld dimensions", rank, map.rank);
  check_alignment(to, kLine, CALLER);
  const long element = map.strides[0], lines = map.box[1] * map.box[2] * map.box[3];
  if (corner[rank - 1] * element % kPiece) fail_at(CALLER, "a box starts inside 16 bytes");
  Copies list;
  for (long line = 0; line < lines; ++line) {
    const char* from = map.start;
    bool inside = true;
    for (long axis = 1, rest = line; axis < rank; rest /= map.box[axis++]) {
      const long index = corner[rank - 1 - axis] + rest % map.box[axis];
      inside &= 0 <= index && index < map.sizes[axis];
      from += index * map.strides[axis];
    }
    for (unsigned offset = 0; offset < kLine; offset += kPiece) {
      Copy& copy = start_copy(list, permuted(shared_address(to) + line * kLine + offset), CALLER);
      const long first = corner[rank - 1] * element + offset, left = map.sizes[0] * element - first;
      if (inside && first >= 0 && left > 0) memcpy(copy.data, from + first, left < kPiece ? left : kPiece);
    }
  }
  hand_to(barrier, list, CALLER);
  barrier.bytes -= lines * kLine;
  release(barrier);
}

void wgmma_fence() { products_begun[warp_index()] = true; }

void start_product(Product* const* lanes) {
  if (!products_begun[warp_index()]) fail_at(running->code, "a product before wgmma_fence");
  if (launch->threads < (warp_index() / 4 + 1) * 4 * kWarp) fail_at(running->code, "a product outside a warpgroup");
  WarpProduct& product = products[warp_index()].items.emplace_back();
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    product[lane] = *lanes[lane];
    if (lanes[lane]->a != lanes[0]->a || lanes[lane]->b != lanes[0]->b)
      fail_at(running->code, "lanes' operands differ");
  }
  read_operand(product[0], true, nullptr);
  if (product[0].a) read_operand(product[0], false, nullptr);
}

void wgmma_commit() {
  products[warp_index()].commit();
  products_begun[warp_index()] = false;
}

void wgmma_wait(int pending) { products[warp_index()].wait(pending, finish_product); }

}  // namespace emulator
