#include "warpsmith.h"

#define FACTOR 2  // knob: 2, 3

void run(ws::Tensor x, ws::Tensor y) {
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = x.data<float>()[i] * FACTOR;
}
