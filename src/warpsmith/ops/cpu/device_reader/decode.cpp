// A format that has no reader in `readers.h`, decoded by its GPU reader. So every format runs on the CPU as soon as it
// has one of those, though several times more slowly than it would with SIMD.
#include "formats/readers.cuh"

using namespace ws;

using Reader = READER;

struct Row {
  const void *codes, *headers;
};

static void decode(Row row, int64 first, int64 count, float* values) {
  const Matrix matrix = {row.codes, row.headers, 0, 0};
  for (int i = 0; i < count; i += Reader::kVec)
    Reader::load(matrix, 0, 0, (first + i) / Reader::kVec).decode(values + i);
}

// A `Format` of formats.h, with no GEMV.
extern "C" __attribute__((visibility("default"))) const struct Format {
  decltype(&::decode) decode;
  const void *gemv, *quantize;
} format = {decode};
