// Attention for one query a sequence. decode.cuh has the body, and FUSED_ROPE and SPARSE pick its policy.
#if FUSED_ROPE

#include "fused_rope.cuh"

extern "C" __global__ void __launch_bounds__(ws::kThreads, MIN_BLOCKS_PER_SM)
    decode_attention(ws::DecodeParams params, int context, int window, ws::FusedRope::Params inputs) {
  ws::decode(params, ws::FusedRope{params, inputs}, context, window);
}

#elif SPARSE

#include "sparse.cuh"

extern "C" __global__ void __launch_bounds__(ws::kThreads, MIN_BLOCKS_PER_SM)
    decode_attention(ws::DecodeParams params, int context, int window, ws::StridedInputs::Params inputs, float scale,
                     ws::OutputGates gates) {
  ws::decode(params, ws::SparseInputs{{params, inputs, scale}, gates}, context, window);
}

#else

#include "strided.cuh"

extern "C" __global__ void __launch_bounds__(ws::kThreads, MIN_BLOCKS_PER_SM)
    decode_attention(ws::DecodeParams params, int context, int window, ws::StridedInputs::Params inputs, float scale) {
  ws::decode(params, ws::StridedInputs{params, inputs, scale}, context, window);
}

#endif
