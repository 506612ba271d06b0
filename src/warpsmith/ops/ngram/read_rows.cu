// y[i] = table[ids[i]], for a table that lies in slabs of pinned host memory. A thread owns one vector of one row, so
// all of a step's reads cross the link at once.
#include "formats/readers.cuh"

using namespace ws;

using Reader = READER;
using Element = ELEMENT;
constexpr int kVec = Reader::kVec, kRowVecs = WIDTH / kVec, kThreads = THREADS;

struct Slabs {
  const Matrix* slabs;
  int64 rows;  // of each
};

extern "C" __global__ void __launch_bounds__(kThreads) read_rows(Slabs table, const int* ids, int count, Element* y) {
  pdl_wait_and_launch();
  const int64 vec = int64{blockIdx.x} * kThreads + threadIdx.x;
  if (vec / kRowVecs >= count) return;
  const uint32 id = ids[vec / kRowVecs], rows = table.rows;
  float values[kVec];
  Reader::load(table.slabs[id / rows], 0, id % rows, vec % kRowVecs).decode(values);
  Vector<Element, kVec>::of(values).store(y + vec * kVec);
}
