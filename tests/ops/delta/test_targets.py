"""At the size of Qwen3.5, no kernel spills or outgrows a Radeon's shared ssm_state."""

import pytest
import torch

from tests.amd.test_targets import Radeon, checked
from warpsmith.ops.delta import DeltaHeads, launch


@pytest.mark.targets
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_full_size_layer_on_amd(dtype):
    gpu, shape = Radeon(), launch.DeltaShape(DeltaHeads(16, 32, 128, 128, tiled=True), dtype, 1e-6)
    checked(
        [*(launch.step_kernel(gpu, shape, drafts) for drafts in (False, True)), *launch.prefill_kernels(gpu, shape)]
    )
    assert shape.scan_bytes <= gpu.shared_bytes
