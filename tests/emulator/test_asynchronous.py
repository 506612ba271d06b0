"""The primitives of matrix.cuh and hopper.cuh against PyTorch, and their misuse against the emulator."""

import pytest
import torch

from tests.emulator import HOPPER_EMULATOR, KernelFault
from tests.emulator.snippets import write_kernel
from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.jit import nvrtc
from warpsmith.jit.variant import Variant

E4M3 = torch.float8_e4m3fn

FRAGMENTS = """
    pdl_wait_and_launch();
    auto& panel = *static_cast<SwizzledAtom<32>*>(dynamic_shared());
    const int lane = threadIdx.x;
    for (int i = 0; i < 8; ++i) cp_async(panel.chunk(lane, i), both + 8 * lane + i, lane != 3);
    cp_async_commit();
    cp_async_wait<0>();
    sync_warp();
    uint32 a[4], b[4];
    float sums[4] = {};
    ldmatrix(a, panel.chunk(lane % 16, lane / 16));
    ldmatrix<TRANSPOSED>(b, TRANSPOSED ? panel.chunk(16 + lane % 16, 0) : panel.chunk(16 + lane % 8, lane / 8));
    mma<ELEMENT>(sums, a, {b[0], b[1]});
    for (int i = 0; i < 4; ++i) out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
"""

# Warp 4 copies, and the warpgroup multiplies the first 32 bytes of terms and then the second.
PRODUCT = """
    struct Space { SwizzledAtom<64> a; SwizzledAtom<256> b; Barrier full; };
    auto& space = aligned_shared<Space>();
    if (threadIdx.x == 0) space.full.start(1);
    sync_block();
    pdl_wait_and_launch();
    if (threadIdx.x == kWarpgroup) {
      space.full.expect(sizeof space.a + COLUMNS * kLineBytes);
      tma_load(space.a.chunks, a, {1, 0, 0}, space.full);
      for (int i = 0; i < COLUMNS / 64; ++i) {
        tma_load(space.b.chunk(64 * i, 0), b, {TRANSPOSED ? 0 : 64 * i, TRANSPOSED ? 64 * i : 0}, space.full);
      }
      space.full.arrive();
    }
    if (threadIdx.x >= kWarpgroup) return;
    space.full.wait(0);
    sync_warp();
    float sums[COLUMNS / 2];
    uint32 held[2][4];
    for (int i = 0; i < 2; ++i) {
      ldmatrix(held[i], space.a.chunk(warp_index() * 16 + lane_index() % 16, 2 * i + lane_index() / 16));
      pin(held[i]);
    }
    const auto operand = [](const uint128* first, int i) {
#if TRANSPOSED
      return mn_major(first + 16 * kLineChunks * i, sizeof(SwizzledAtom<64>));
#else
      return k_major(first + 2 * i);
#endif
    };
    wgmma_fence();
    for (int i = 0; i < 2; ++i) {
      if (HELD) wgmma<ELEMENT>(sums, held[i], operand(space.b.chunks, i), i);
      else wgmma<ELEMENT>(sums, operand(space.a.chunks, i), operand(space.b.chunks, i), i);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    for (int i = 0; i < COLUMNS / 2; ++i) {
      out[(warp_index() * 16 + lane_index() / 4 + i / 2 % 2 * 8) * COLUMNS + i / 4 * 8 + lane_index() % 4 * 2 + i % 2] =
          sums[i];
    }
"""


def small_integers(*shape, dtype):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.restricted
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, False), (torch.float16, True), (E4M3, False)])
def test_fragments_from_a_panel(device, tmp_path, dtype, transposed):
    both, out = small_integers(32, 128 // dtype.itemsize, dtype=dtype), torch.empty(16, 8, device=device)
    source = write_kernel(tmp_path, "const uint128* both, float* out", FRAGMENTS, "matrix.cuh")
    kernel = jit.gpu_for(device).kernel(source, ELEMENT=dtype, TRANSPOSED=transposed)
    kernel.launch(1, 32, both.to(device), out, shared=4096)
    values, terms = both.float(), 32 // dtype.itemsize
    values[3] = 0
    assert torch.equal(out.cpu(), values[:16, :terms] @ (values[16:, :8] if transposed else values[16:24, :terms].T))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "columns", "transposed", "held"),
    [
        (torch.bfloat16, 256, False, False),
        (torch.float16, 128, True, False),
        (torch.bfloat16, 192, True, True),
        (E4M3, 64, False, True),
    ],
)
def test_a_warpgroup_product_of_boxes(device, tmp_path, dtype, columns, transposed, held):
    gpu, width, terms = jit.gpu_for(device), 128 // dtype.itemsize, 64 // dtype.itemsize
    a = small_integers(2, 61, 2 * width, dtype=dtype).to(device)[..., :width]
    b = small_integers(*((64, columns - 8) if transposed else (columns - 8, width)), dtype=dtype).to(device)
    parameters = "const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float* out"
    source = write_kernel(tmp_path, parameters, PRODUCT.replace("\n#", "\n    #"), "hopper.cuh")
    constants = {"ELEMENT": dtype, "COLUMNS": columns, "TRANSPOSED": transposed, "HELD": held}
    out, expected = torch.empty(64, columns, device=device), torch.zeros(64, columns, device=device)
    maps = gpu.tensor_map(a, 1, 64), gpu.tensor_map(b, 64)
    gpu.kernel(source, **constants).launch(1, 160, *maps, out, shared=43 * 1024)
    left = a[1].float().T if transposed and not held else a[1].float()
    right = b.float() if transposed else b.float().T
    expected[: len(left), :-8] = left[:, :terms] @ right[:terms]
    assert torch.equal(out, expected)
    assert nvrtc.cubin(Variant.of(source, constants), "sm_90a")


def test_packing_e4m3_rounds_and_saturates(device, tmp_path):
    halves = torch.arange(-(2**15), 2**15, 4).to(torch.int16).view(torch.float16).float()
    values, out = torch.cat([halves, halves * (1 + 2**-20)]), torch.empty(2**14, dtype=torch.int32, device=device)
    body = """pdl_wait_and_launch();
    const int i = blockIdx.x * 256 + threadIdx.x;
    out[i] = pack_e4m3(x[2 * i], x[2 * i + 1]);"""
    source = write_kernel(tmp_path, "const float* x, uint32* out", body, "e4m3.cuh")
    jit.gpu_for(device).kernel(source).launch(64, 256, values.to(device), out)
    packed = out.cpu().to(torch.int16).view(E4M3).float()
    torch.testing.assert_close(packed, values.clamp(-448, 448).to(E4M3).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("tensor", "lines"),
    [
        (torch.zeros(4, 12, dtype=torch.bfloat16), (4,)),
        (torch.zeros(4, 24, dtype=torch.bfloat16)[:, 4:], (4,)),
        (torch.zeros(16, dtype=torch.bfloat16).expand(4, 16), (4,)),
        (torch.zeros(4, 16, dtype=torch.bfloat16), (512,)),
    ],
)
def test_a_tensor_that_cannot_be_mapped(tensor, lines):
    with pytest.raises(ArgumentError, match="cannot be copied in boxes"):
        HOPPER_EMULATOR.tensor_map(tensor, *lines)


MISUSE = """
    struct Space { SwizzledAtom<64> panel; Barrier full, other; };
    auto& [panel, full, other] = aligned_shared<Space>();
    const int i = threadIdx.x;
    if (i == 0) full.start(1), other.start(1);
    pdl_wait_and_launch();
    sync_block();
    float sums[32];
    const auto start = [&] {
      wgmma_fence();
      wgmma<bf16>(sums, k_major(panel.chunks), k_major(panel.chunks), false);
      wgmma_commit();
    };
    if (fault == 0) full.wait(0);
    if (fault == 1) panel.chunks[i] = {}, sync_block(), start(), wgmma_wait<0>();
    if (fault == 2) start();
    if (fault == 3 && i == 0) cp_async(panel.chunks, x), full.expect_cp_async(), full.arrive();
    if (fault == 4) {  // the panel is handed back while the product may read it
      if (i >= kWarpgroup) full.wait(0), panel.chunks[0] = {}, fence_proxy_async();
      if (i < kWarpgroup) start(), named_barrier_sync(1, kWarpgroup);
      if (i == 0) full.arrive();
      if (i < kWarpgroup) wgmma_wait<0>();
    }
    if (fault == 5) {  // the wrong barrier
      if (i == 0) other.arrive(), panel.chunks[0] = {}, full.arrive();
      if (i == 32) other.wait(0), x[0] = panel.chunks[0];
      if (i == 64) full.wait(0), x[1] = panel.chunks[0];
    }
    if (fault == 6) cp_async(panel.chunks + i, x), cp_async_commit(), sync_block(), x[1] = panel.chunks[i];
"""


def misuse(folder, fault, threads=128):
    x = torch.zeros(2, 4)
    kernel = HOPPER_EMULATOR.kernel(write_kernel(folder, "uint128* x, int fault", MISUSE, "hopper.cuh"))
    kernel.launch(1, threads, x, fault, shared=10 * 1024)
    return x


@pytest.mark.parametrize(
    ("fault", "message"),
    list(
        enumerate(
            ["deadlock", "no fence_proxy_async", "product outlives", "copy outlives", "race", "32: a race|0: a race"]
        )
    ),
)
def test_misuse_is_named(tmp_path, fault, message):
    with pytest.raises(KernelFault, match=message):
        misuse(tmp_path, fault, 160 if fault == 4 else 128)


def test_a_copy_that_is_not_waited_for_gives_nan(tmp_path):
    assert misuse(tmp_path, 6)[1].isnan().all()
