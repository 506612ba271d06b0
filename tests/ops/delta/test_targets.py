"""At the size of Qwen3.5, no kernel spills or outgrows a Radeon's shared memory."""

import pytest
import torch

from tests.amd.test_targets import Radeon, checked
from warpsmith.ops.delta import DeltaHeads, plan


@pytest.mark.targets
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_full_size_layer_on_amd(dtype):
    gpu, layout = Radeon(), plan.Layout(DeltaHeads(16, 32, 128, 128, tiled=True), dtype, 1e-6)
    checked([plan.step_kernel(gpu, layout), *plan.prefill_kernels(gpu, layout)])
    assert layout.scan_bytes <= gpu.shared_bytes
