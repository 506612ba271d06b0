"""Each primitive against PyTorch. With a GPU the same tests run on it, which holds the two to one meaning."""

import math

import pytest
import torch

from tests.emulator.snippets import write_kernel
from warpsmith import jit

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def run(device, tmp_path):
    """Runs `body` with `i` over `count` threads, and returns the tensors as it left them."""

    def run(parameters, body, count, *tensors, threads=32, **constants):
        prologue = "pdl_wait_and_launch(); const int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
        kernel = jit.gpu_for(device).kernel(write_kernel(tmp_path, parameters, prologue + body), **constants)
        tensors = [tensor.to(device) for tensor in tensors]
        kernel.launch(count // threads, threads, *tensors)
        return [tensor.cpu() for tensor in tensors]

    torch.manual_seed(0)
    return run


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)


def assert_same_bits(ours, theirs):
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(ours[~ours.isnan()].view(torch.uint8), theirs[~ours.isnan()].view(torch.uint8))


@HALVES
def test_unpacking_every_value(run, dtype):
    body = "const Pair pair = unpack<ELEMENT>(x[i]); y[2 * i] = pair.low; y[2 * i + 1] = pair.high;"
    x, y = run("const uint32* x, float* y", body, 2**15, every_value(dtype), torch.empty(2**16), ELEMENT=dtype)
    assert_same_bits(y, x.float())


@HALVES
def test_packing_rounds_every_tie_and_its_neighbours(run, dtype):
    exact = every_value(dtype).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    ties[0] = 65520  # between the largest FP16 and infinity
    x = torch.cat([exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    body = "y[i] = pack<ELEMENT>(x[2 * i], x[2 * i + 1]);"
    _, y = run("const float* x, uint32* y", body, len(x) // 2, x, torch.empty_like(x, dtype=dtype), ELEMENT=dtype)
    assert_same_bits(y, x.to(dtype))


def test_permuting_bytes(run):
    source = torch.randint(256, (64, 8), dtype=torch.uint8)
    picks = torch.randint(8, (64, 4))
    selectors = (picks << torch.arange(0, 16, 4)).sum(1).int()
    body = "y[i] = permute_bytes(x[2 * i], x[2 * i + 1], y[i]);"
    _, y = run("const uint32* x, uint32* y", body, 64, source, selectors)
    assert torch.equal(y.view(torch.uint8).view(64, 4), source.gather(1, picks))


def test_looking_up_nibbles_and_the_arithmetic_of_bytes(run):
    body = """
        const Codebook book = Codebook::of({127, 104, 83, 65, 49, 35, 22, 0}, {1, 13, 25, 38, 53, 69, 89, 127});
        entries[i] = look_up(book, x[i], 128);
        sums[i] = dp4a(x[i], x[63 - i], i);
        for (int j = 0; j < 4; ++j) bytes[4 * i + j] = raised_byte<8>(x[i], j) - kByteBase<8>;
    """
    x = torch.randperm(256).byte().view(64, 4)
    results = torch.empty(64, 8, dtype=torch.uint8), torch.empty(64, dtype=torch.int32), torch.empty(64, 4)
    _, entries, sums, values = run("const uint32* x, Octet* entries, int* sums, float* bytes", body, 64, x, *results)
    book = torch.tensor([-127, -104, -83, -65, -49, -35, -22, 0, 1, 13, 25, 38, 53, 69, 89, 127])
    signed = x.view(torch.int8).long()
    assert torch.equal(entries.long(), 128 + book[torch.stack([x & 15, x >> 4], 2).flatten(1).long()])
    assert torch.equal(sums.long(), (signed * signed.flip(0)).sum(1) + torch.arange(64))
    assert torch.equal(values, x.float())


def test_unpacking_every_e4m3(run):
    x = torch.arange(256).byte()
    body = "const Pair pair = unpack_e4m3(x[i] | 0xabcd0000); y[2 * i] = pair.low; y[2 * i + 1] = pair.high;"
    _, y = run("const uint16* x, float* y", body, 128, x, torch.empty(256))
    assert_same_bits(y, x.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("function", "reference", "edges"),
    [
        ("fast_exp2", torch.exp2, {-130.0: 0.0, -math.inf: 0.0, 128.0: math.inf}),
        ("fast_log2", torch.log2, {1e-40: -math.inf, 0.0: -math.inf}),
        ("fast_rsqrt", torch.rsqrt, {1e-40: math.inf, math.inf: 0.0}),
        ("fast_reciprocal", torch.reciprocal, {-1e-38: -math.inf, 3e38: 0.0}),
    ],
)
def test_special_functions_flush_subnormals(run, function, reference, edges):
    x = torch.cat([torch.tensor(list(edges)), torch.rand(64 - len(edges)) * 20 + 2])
    [y] = run("float* x", f"x[i] = {function}(x[i]);", 64, x.clone())
    assert y[: len(edges)].tolist() == list(edges.values())
    torch.testing.assert_close(y[len(edges) :], reference(x[len(edges) :]), rtol=1e-6, atol=0)


def test_warp_operations(run):
    body = """
        y[i] = shuffle(x[i], x[i] % 32);
        y[64 + i] = shuffle_xor(x[i], 5);
        y[128 + i] = extract_bits(x[i], 3, 5);
        y[192 + i] = warp_max(x[i]);
        y[256 + i] = warp_running_sum(x[i]);
        y[320 + i] = warp_total(x[i]);
    """
    x = torch.randint(1000, (2, 32), dtype=torch.int32)
    _, y = run("const uint32* x, uint32* y", body, 64, x, torch.empty(6, 2, 32, dtype=torch.int32), threads=64)
    lanes = torch.arange(32)
    assert torch.equal(y[0], x.gather(1, x.long() % 32))
    assert torch.equal(y[1], x[:, lanes ^ 5])
    assert torch.equal(y[2], x // 8 % 32)
    assert (y[5] == x.sum(1, keepdim=True)).all()
    assert (y[3] == x.amax(1, keepdim=True)).all()
    assert (y[4] == x.cumsum(1)).all()


@HALVES
def test_mma_has_the_documented_layout(run, dtype):
    body = """
        const int quad = i / 4, pair = i % 4, top = quad * 8 + pair, out = quad * 8 + pair * 2;
        float sums[4] = {c[out], c[out + 1], c[out + 64], c[out + 65]};
        mma<ELEMENT>(sums, {a[top], a[top + 64], a[top + 4], a[top + 68]}, {b[top], b[top + 4]});
        c[out] = sums[0], c[out + 1] = sums[1], c[out + 64] = sums[2], c[out + 65] = sums[3];
    """
    a, b, c = (torch.randint(-9, 10, shape).float() for shape in [(16, 16), (8, 16), (16, 8)])
    parameters = "const uint32* a, const uint32* b, float* c"
    *_, sums = run(parameters, body, 32, a.to(dtype), b.to(dtype), c.clone(), ELEMENT=dtype)
    assert torch.equal(sums, c + a @ b.T)


def test_shared_memory_barriers_and_atomics_in_the_largest_block(run):
    body = """
        __shared__ alignas(16) uint32 values[1024];
        __shared__ uint32 total;
        values[threadIdx.x] = i;
        if (threadIdx.x == 0) total = 0;
        sync_block();
        atomic_add(&total, 1);
        sync_block();
        y[i] = values[1023 - threadIdx.x] + total;
        atomic_add(sum, 1ull << 32);
    """
    y, total = torch.empty(2, 1024, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    y, total = run("uint32* y, uint64* sum", body, 2048, y, total, threads=1024)
    assert (y == torch.arange(2048).view(2, 1024).flip(1) + 1024).all()
    assert total.item() == 2048 << 32
