"""Every portable kernel compiles for RDNA2 and RDNA3, into the instructions that it was written for."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import launched
from tests.amd.clang import compile_for
from tests.formats.blocks import GGUF_TYPES
from tests.ops.attention.scenes import layer
from tests.ops.test_plans import META, RecordingGpu, floats, layer_of, sublayer, weight
from tests.test_targets import KERNELS, includes, selection
from warpsmith import jit
from warpsmith.formats import quantized, reader_of
from warpsmith.jit.devices import standing_in
from warpsmith.jit.signature import read_parameters
from warpsmith.ops.attention import decode
from warpsmith.ops.attention.params import AttentionShape
from warpsmith.ops.attention.rope import Prologue
from warpsmith.ops.attention.select import DecodeTraits
from warpsmith.ops.attention.select import select as select_attention
from warpsmith.ops.linear import project, project_and_score
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.moe.decode import GemvLauncher
from warpsmith.ops.moe.launcher import KernelSpec
from warpsmith.ops.moe.layer import Routes
from warpsmith.ops.moe.select import Caller, SharedTraits, select
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing

pytestmark = pytest.mark.targets

ARCHES = ["gfx1030", "gfx1100"]
FOR_TENSOR_CORES = {f"{kind}_{half}" for kind in ("skinny", "imma") for half in ("gate_up", "down", "linear")}
PORTABLE = [source for source in KERNELS if source.stem not in FOR_TENSOR_CORES and not includes(source, "matrix.cuh")]
BF16 = torch.bfloat16


class Radeon(jit.Gpu):
    """An RX 6800 XT for ops to plan on. Its kernels are their variants."""

    def __init__(self):
        super().__init__("Radeon", "gfx1030", 36, 64 * 1024, 4 << 20, has_pdl=False, has_tensor_cores=False)

    def _load(self, variant):
        return variant


def variants_of(*calls):
    """The kernels that these calls launch on the Radeon."""
    gpu = RecordingGpu.like(Radeon())
    with standing_in(gpu, META):
        for call in calls:
            call()
    return list(dict.fromkeys(gpu.launched))


def checked(variants):
    """Their code for each GPU, held to what goes for every kernel."""
    jobs = [(variant, arch) for variant in variants for arch in ARCHES]
    with ThreadPoolExecutor(len(ARCHES)) as pool:
        codes = list(pool.map(lambda job: compile_for(*job), jobs))
    for (variant, arch), code in zip(jobs, codes, strict=True):
        where, metadata = f"{variant} on {arch}", code.metadata
        assert f"{variant.name}.kd\0".encode() in code.binary, where
        assert read_parameters(code.binary), where
        assert code.count("s_endpgm"), where
        assert metadata["wavefront_size"] == 32, where
        assert (metadata["private_segment_fixed_size"], metadata["vgpr_spill_count"]) == (0, 0), where
        assert metadata["group_segment_fixed_size"] <= 64 * 1024, where
        # A block fits the four SIMDs of a work-group processor, each with 1024 registers a lane.
        assert metadata["vgpr_count"] <= min(256, 1024 * 4 * 32 // metadata["max_flat_workgroup_size"]), where
        assert not code.count(r"scratch_.*|s_swappc.*|.*bf16.*|v_wmma.*|.*atomic.*_f32"), where
    return codes


def needs_tensor_cores(variant):
    """Decode attention holds more keys in its registers where products take none."""
    macros = dict(variant.macros)
    if variant.name != "decode_attention" or macros["KEYS_PER_WARP"] == "16":
        return False
    return int(macros["KEYS_PER_WARP"]) > 32 or int(macros["HEAD_DIM"]) > 80


@pytest.mark.parametrize("source", PORTABLE, ids=lambda source: source.stem)
def test_every_portable_kernel(source):
    variants = [Radeon().kernel(source, **dict(variant.macros)) for variant in launched.variants_of(source)]
    variants = [variant for variant in variants if not needs_tensor_cores(variant)]
    assert variants, f"no test has launched {source.name} since it last changed: run `make test`, or add one"
    checked(selection(variants))


@pytest.mark.parametrize("format", GGUF_TYPES)
def test_the_dp4a_product_at_full_size(format):
    _, gemm = variants_of(lambda: project(weight("BF16", 256, 4096), weight(format, 128, 4096), dtype=BF16))
    for code in checked([gemm]):
        assert_dp4a_product(code)


def assert_dp4a_product(code):
    """A slice is 2 pieces, of a lane's 4 rows and a warp's 16 tokens. None may be read or written in parts."""
    assert code.count("v_dot4c_i32_i8|v_dot4_i32_iu8") >= 8 * 4 * 16
    assert code.count("ds_(read|load)_b128") == 2 * (4 + 16)
    assert code.count("ds_(write|store)_b128") == 2 * 3 * 2  # before the loop, and in it
    assert code.count("s_barrier") == 2
    assert 2 * code.metadata["group_segment_fixed_size"] <= 64 * 1024, "two blocks should share a compute unit"


@pytest.mark.parametrize("format", ["IQ4_XS", "Q4_K", "Q2_K", "IQ3_S", "FP8_BLOCK", "BF16"])
def test_a_full_size_layer(format):
    layer, x, router = layer_of(format), floats(1, 2048), FoldedRouter(floats(128, 2048), weight("BF16", 128, 4096))
    qkv, mixed = tuple(weight(format, n, 2048) for n in (4096, 512, 512)), weight("BF16", 1, 4096)
    for variant in variants_of(
        lambda: project(x, qkv, norm=Norm(x[0], 1e-6), dtype=BF16),
        lambda: project_and_score(jit.gpu_for(META), mixed, weight(format, 2048, 4096), x, 1.0, router),
        functools.partial(sublayer(layer, 1), scores=floats(1, 128)),
        *(sublayer(layer, tokens) for tokens in (128, 2048)),
    ):
        for code in checked([variant]):
            if ("MATH", "Dp4a") in variant.macros:
                assert_dp4a_product(code)
            if variant.name.startswith("gemv_"):
                assert code.count(".*_dpp"), "sums over a warp should stay out of LDS"
                assert not code.count("v_dot4.*"), "decode should keep its activations"
                assert code.count("v_cvt_f32_ubyte[0-3]") or format in ("FP8_BLOCK", "BF16")


@pytest.mark.parametrize(("count", "top_k", "intermediate", "slots"), [(512, 10, 512, 1), (64, 6, 1408, 2)])
def test_an_offloaded_layer_with_a_shared_expert(count, top_k, intermediate, slots):
    gpu, routes = Radeon(), Routes.from_logits(floats(1, count + 1), Routing(top_k))
    experts, shared = layer_of("IQ4_NL", count, intermediate).experts, SharedTraits(slots, (reader_of("Q8_0"),) * 3)
    traits = experts.traits(top_k, BF16, Caller.ROUTED)._replace(offloaded=True, shared=shared)
    GemvLauncher(KernelSpec(gpu, traits, select(gpu, traits, 1), routes.constants, "silu", torch.float32), experts)
    assert len(checked(gpu._kernels)) == 2 * len(ARCHES)


def test_iq4_xs_is_decoded_with_no_table_in_memory():
    for code in checked([quantized._kernel(Radeon(), "Packed<IQ4_XS>", 2048, torch.float32)]):
        runs = quantized.LOADS_IN_FLIGHT
        assert code.count("v_bfe_u32") >= 4 * runs
        assert code.count("v_perm_b32") == 32 * runs  # four for every four weights
        assert code.count("(global|flat|buffer)_load.*") == 3 * runs  # codes, scale and factor
        assert not code.count("s_getpc.*"), "that is how a constant table's address is found"


@pytest.mark.parametrize(
    ("heads", "stored"),
    [
        *(
            (heads, BF16)
            for heads in [(32, 4, 128), (64, 8, 64), (64, 4, 128), (16, 2, 256), (16, 2, 512), (16, 1, 576)]
        ),
        ((32, 4, 128), torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_decode_attention_at_full_size(heads, stored):
    gpu, latent = Radeon(), heads[2] == 576
    shape = AttentionShape(BF16, stored, *heads, 512 if latent else heads[2], 32, latent, fused_rope=not latent)
    config = select_attention(gpu, shape, 1)
    if latent:
        variant = decode.compiled(gpu, config, shape)
    else:
        variant = decode.compiled_with_rope(
            gpu, config, shape, Prologue.of(layer("cpu", heads), BF16, stored), 0.1, False
        )
    for code in checked([variant]):
        assert (
            code.metadata["group_segment_fixed_size"] + DecodeTraits.of(shape).shared_bytes(config) <= gpu.shared_bytes
        )
