// The policy of sparse attention's last stage. Each token is a sequence whose pages are the groups that it has chosen,
// so all but the epilogue, which has the layer's output gate, is that of any paged call.
#pragma once

#include "strided.cuh"

namespace ws {

// [tokens, heads, kHeadDimV], or null.
struct OutputGates {
  const Element* values;
  int64 token_stride, head_stride;
};

struct SparseInputs : StridedInputs {
  const OutputGates& gates;

  WS_DEVICE void gate(PartialVec& part, int index) const {
    if (!gates.values) return;
    const int64 head =
        block::sequence() * gates.token_stride + block::head(BlockPartial::head(index)) * gates.head_stride;
    scale_output(part, [&](int i) { return sigmoid(to_float(gates.values[head + BlockPartial::column(index) + i])); });
  }
};

}  // namespace ws
