// The heads that a kernel is compiled for.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;  // of the MMA operands and the output
constexpr int kQueryHeads = QUERY_HEADS;
constexpr int kKvHeads = KV_HEADS;

}  // namespace ws
