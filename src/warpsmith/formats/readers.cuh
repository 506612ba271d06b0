// Every reader that `quant_formats.py` may name.
#pragma once

#include "formats/dense.cuh"
#include "formats/four_bit.cuh"
#include "formats/fp8.cuh"
#include "formats/gguf.cuh"
#include "formats/low_bit.cuh"
