"""Which kernels run when. The tensors are on the meta device, so a plan that read a value on the host would fail here,
as it would in a CUDA graph's capture. Nothing is compiled.
"""

import functools

import pytest
import torch

import warpsmith as ws
from tests.facts import h100
from warpsmith import formats
from warpsmith.jit.devices import standing_in
from warpsmith.ops.linear import project
from warpsmith.ops.linear import select as linear
from warpsmith.ops.moe import Experts, MoeLayer, feed_forward, plan_of
from warpsmith.ops.moe import select as moe
from warpsmith.ops.moe.layer import SHARED_GATE
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing
from warpsmith.optimizer.autotune.discover import DryRunGpu

META, BF16, HIDDEN = torch.device("meta"), torch.bfloat16, 2048
GPUS = {
    "H100": h100(),
    "4090": h100(arch="sm_89", hopper=False, shared_bytes=99 << 10),
    "B200": h100(arch="sm_100", hopper=False),
    "Radeon": h100(arch="gfx1030", hopper=False, has_tensor_cores=False, shared_bytes=64 << 10),
    "CPU": None,
}


class RecordingGpu(DryRunGpu):
    @functools.cached_property
    def launched(self):
        return []

    def _load(self, variant):
        kernel = super()._load(variant)
        kernel.launch = lambda *arguments, **options: self.launched.append(variant)
        return kernel


def launches_of(name, call):
    """The names of the kernels that `call` launches on this GPU, in one string."""
    gpu = RecordingGpu.like(GPUS[name])
    with standing_in(gpu, META):
        call()
    return " ".join(variant.name for variant in gpu.launched)


def weight(format, *shape):
    return torch.empty(shape, dtype=BF16, device=META) if format == "BF16" else formats.empty(shape, format, META)


def floats(*shape):
    return torch.empty(shape, device=META)


def layer_of(format, experts=128, intermediate=768, routing=Routing(8), hidden=HIDDEN):  # noqa: B008
    shapes = (experts, intermediate, hidden), (experts, intermediate, hidden), (experts, hidden, intermediate)
    router = weight("BF16", experts, hidden) if routing else None
    return MoeLayer(Experts(*(weight(format, *shape) for shape in shapes)), router, routing)


def sublayer(layer, tokens, shared=None):
    x = floats(tokens, layer.experts.down.shape[1])
    return functools.partial(feed_forward, x, layer, norm=Norm(x[0], 1e-6), dtype=BF16, residual=x, shared=shared)


@pytest.mark.parametrize(
    ("gpu", "format", "tokens", "kind", "launches"),
    [
        ("CPU", "BF16", [1, 500], "reference", None),
        ("H100", "IQ4_XS", [1, 4], "imma", "imma_linear"),
        ("H100", "Q8_0", [1], "gemv", "gemv_linear"),
        ("H100", "BF16", [2], "skinny_gemm", "rms_norm skinny_linear"),
        ("H100", "IQ4_XS", [5, 32, 64], "skinny_gemm", "rms_norm skinny_linear"),
        ("H100", "IQ4_XS", [65, 512, 20_000], "gemm", "rms_norm gemm_linear"),
        ("4090", "BF16", [65, 512], "cublas", "rms_norm"),
        ("4090", "IQ4_XS", [65, 512], "cublas", "rms_norm dequantize"),
        ("Radeon", "IQ4_XS", [1], "gemv", "gemv_linear"),
        ("Radeon", "IQ4_XS", [2, 8], "gemv", "rms_norm gemv_linear"),
        ("Radeon", "IQ4_XS", [9, 128], "simt_gemm", "rms_norm simt_linear"),
        ("Radeon", "IQ4_XS", [129], "simt_gemm", "rms_norm quantize_activations simt_linear"),
        ("Radeon", "FP8_BLOCK", [129], "simt_gemm", "rms_norm simt_linear"),
        ("Radeon", "F32", [129], "simt_gemm", "rms_norm simt_linear"),
    ],
)
def test_linear(gpu, format, tokens, kind, launches):
    matrix, norm = weight(format, 4096, HIDDEN), Norm(floats(HIDDEN), 1e-6)
    traits = linear.LinearTraits((formats.describe(matrix)[0],), (4096,), HIDDEN, BF16, BF16, True, in_engine=True)
    for count in tokens:
        assert linear.select(GPUS[gpu], traits, count).kind == kind
        call = functools.partial(project, floats(count, HIDDEN), matrix, norm=norm, dtype=BF16)
        assert launches is None or launches_of(gpu, call) == launches


def test_only_the_engine_hands_a_linear_layer_to_cublas():
    assert launches_of("4090", lambda: ws.linear(weight("BF16", 512, 64), weight("BF16", 64, 64))) == "gemm_linear"


GEMV, SKINNY = "gemv_gate_up gemv_down", "skinny_gate_up skinny_down"
IMMA = "imma_gate_up imma_down"
GROUPED = "moe_sort grouped_gemm_gate_up grouped_gemm_down moe_combine"
SIMT = "simt_gate_up simt_down moe_combine"


@pytest.mark.parametrize(
    ("gpu", "format", "tokens", "kind", "gathers", "launches"),
    [
        ("CPU", "BF16", [1, 500], "reference", False, None),
        ("H100", "IQ4_XS", [1], "gemv", False, f"gemv_linear {GEMV}"),
        ("H100", "IQ4_XS", [2, 4], "imma", False, f"gemv_linear {IMMA}"),
        ("H100", "IQ4_XS", [5, 19], "imma", False, f"rms_norm skinny_linear {IMMA}"),
        ("H100", "BF16", [2, 8], "gemv", False, f"rms_norm skinny_linear {GEMV}"),
        ("H100", "IQ4_XS", [20, 128], "skinny_gemm", False, f"rms_norm skinny_linear route {SKINNY}"),
        ("H100", "IQ4_XS", [129, 512], "grouped_gemm", True, f"rms_norm gemm_linear route {GROUPED}"),
        ("4090", "BF16", [129, 512], "grouped_gemm", True, f"rms_norm route {GROUPED}"),
        ("B200", "BF16", [256], "grouped_gemm", True, f"rms_norm route {GROUPED}"),
        ("B200", "BF16", [257], "grouped_mm", True, "rms_norm route"),
        ("B200", "IQ4_XS", [257], "grouped_gemm", True, f"rms_norm route {GROUPED}"),
        ("Radeon", "IQ4_XS", [9, 32], "gemv", False, f"rms_norm simt_linear {GEMV}"),
        ("Radeon", "IQ4_XS", [33, 128], "simt_gemm", True, f"rms_norm simt_linear route moe_sort {SIMT}"),
        (
            "Radeon",
            "IQ4_XS",
            [129],
            "simt_gemm",
            True,
            f"rms_norm simt_linear route moe_sort quantize_activations {SIMT}",
        ),
    ],
)
def test_moe(gpu, format, tokens, kind, gathers, launches):
    layer = layer_of(format)
    offloaded = layer.experts.traits(8, BF16, moe.Caller.ROUTED)._replace(offloaded=True)
    for count in tokens:
        assert plan_of(GPUS[gpu], layer, count, BF16).kind == kind
        assert moe.select(GPUS[gpu], offloaded, count).gathers == gathers
        assert launches is None or launches_of(gpu, sublayer(layer, count)) == launches


@pytest.mark.parametrize(("tokens", "launches"), [(1, GEMV), (4, IMMA), (64, SKINNY), (512, GROUPED)])
def test_the_public_layer_launches_the_same_kernels(tokens, launches):
    (gate, up, down, *_), ids = layer_of("IQ4_XS").experts, floats(tokens, 8).int()
    x = weight("BF16", tokens, HIDDEN)
    assert launches_of("H100", lambda: ws.moe(x, (gate, up), down, ids, ids.float())) == launches


@pytest.mark.parametrize(
    ("gpu", "tokens", "launches"),
    [
        ("H100", 1, GEMV),
        ("H100", 32, "rms_norm skinny_linear activate_rows skinny_linear"),
        ("H100", 512, f"rms_norm {GROUPED}"),
        ("4090", 129, "rms_norm"),
    ],
)
def test_a_dense_mlp(gpu, tokens, launches):
    assert launches_of(gpu, sublayer(layer_of("BF16", 1, routing=None), tokens)) == launches


@pytest.mark.parametrize(
    ("gpu", "tokens", "format", "width", "fused"),
    [
        ("H100", 1, "Q8_0", 768, True),
        ("H100", 1, "IQ4_XS", 9 * 768, True),
        ("H100", 3, "IQ4_XS", 2 * 768, True),
        ("Radeon", 1, "IQ4_XS", 768, True),
        ("H100", 3, "IQ4_XS", 3 * 768, False),  # each token would read it again
        ("H100", 1, "IQ4_XS", 1024, False),  # it is no whole number of slots
        ("H100", 1, "BF16", 768, False),  # its vectors are too short
        ("H100", 16, "Q8_0", 768, True),
        ("H100", 32, "IQ4_XS", 768, False),
    ],
)
def test_a_shared_expert(gpu, tokens, format, width, fused):
    layer, shared = layer_of("IQ4_XS"), layer_of(format, 1, width, SHARED_GATE)
    assert plan_of(GPUS[gpu], layer, tokens, BF16, shared).fuses_shared == fused
    assert (launches_of(gpu, sublayer(layer, tokens, shared)) == launches_of(gpu, sublayer(layer, tokens))) == fused


def test_a_norm_that_is_too_wide_is_not_fused():
    assert launches_of("H100", sublayer(layer_of("BF16", hidden=12288), 1)) == f"rms_norm gemv_linear {GEMV}"


@pytest.mark.parametrize("gpu", ["H100", "4090", "B200", "Radeon"])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (512, 10)])
def test_only_kernels_that_take_the_table_read_offloaded_experts_in_place(gpu, experts, top_k):
    traits = layer_of("BF16", experts).experts.traits(top_k, BF16, moe.Caller.ROUTED)._replace(offloaded=True)
    plans = {moe.select(GPUS[gpu], traits, tokens) for tokens in range(1, 1200)}
    assert {plan.kind for plan in plans if not plan.gathers} <= {"gemv", "skinny_gemm"}
