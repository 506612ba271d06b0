import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError

ECHO = Path(__file__).with_name("echo.cu")
INCREMENT = Path(__file__).with_name("increment.cu")


def echo(device, grid=1, threads=32, shared=4, small=-7, real=2.5, large=-(2**40), view=None):
    out = torch.zeros(10, dtype=torch.int64, device=device)
    view = view or (torch.arange(100, 110, device=device)[2:], 3)
    kernel = jit.gpu_for(device).kernel(ECHO)
    kernel.launch(grid, threads, True, out, small, view, real, large, None, shared // 4, shared=shared)
    return out.tolist()


@pytest.mark.parametrize(("grid", "seen"), [(5, [5, 1, 1]), ((2, 3), [2, 3, 1]), ((2, 3, 4), [2, 3, 4])])
def test_every_kind_of_argument_arrives(device, launches, grid, seen):
    assert echo(device, grid, threads=96) == [1, -7, 105, 10, -(2**40), 1, *seen, 96]
    assert launches == ["echo"]


def test_an_int_serves_as_a_float(device):
    assert echo(device, real=3)[3] == 12


def test_a_block_may_have_all_the_shared_memory(device):
    gpu = jit.gpu_for(device)
    assert echo(device, shared=gpu.shared_bytes)[1] == -7
    most = 2 if gpu.restricted else 1  # the RTX 4090 switch limits a block, and not the H100's multiprocessor
    assert 1 <= gpu.kernel(ECHO).resident_blocks(32, gpu.shared_bytes) <= most
    assert gpu.kernel(ECHO).resident_blocks(32) > most


def test_an_empty_grid_launches_nothing(device, launches):
    assert echo(device, grid=(3, 0)) == [0] * 10
    assert echo(device)[0] == 1
    assert launches == ["echo"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"small": 2**31},
            "argument 2 of the kernel echo is 2147483648; it should be an int that fits int32",
        ),
        ({"large": 1.5}, "argument 5 .* is 1.5; it should be an int"),
        ({"real": "x"}, "argument 4 .* should be a float"),
        ({"view": (None, 1, 2)}, r"argument 3 .* is \(None, 1, 2\); it should be a tuple of 2"),
        ({"threads": 257}, "257 threads .* 1 to 256"),
        ({"shared": 1 << 20}, "1048576 bytes of dynamic shared memory"),
        ({"grid": (1, 65536)}, r"grid .* is \(1, 65536\)"),
        ({"grid": -1}, "grid .* is -1"),
    ],
)
def test_a_bad_launch_is_refused_and_harms_nothing(device, change, message):
    right = echo(device)
    with pytest.raises(ArgumentError, match=message):
        echo(device, **change)
    assert echo(device) == right


def test_a_first_launch_checks_the_count_and_kinds(device):
    kernel = jit.gpu_for(device).kernel(INCREMENT, STEP=11)
    values = torch.zeros(32, dtype=torch.int32, device=device)
    with pytest.raises(ArgumentError, match="takes 1 arguments, not 2"):
        kernel.launch(1, 32, values, 1)
    with pytest.raises(ArgumentError, match="is 64; it should be a tensor or None"):
        kernel.launch(1, 32, 64)
    kernel.launch(1, 32, values)
    assert values.tolist() == [11] * 32


def test_a_prepared_launch_takes_new_tensors_and_shares_its_kernel(device):
    kernel = jit.gpu_for(device).kernel(INCREMENT, STEP=5)
    first, second, third = torch.zeros(3, 64, dtype=torch.int32, device=device)
    prepared = kernel.prepare((2, 1, 1), 32, jit.Later(1))
    prepared((third, first))
    kernel.launch(1, 32, third)
    prepared((third, second))
    prepared((third, first))
    assert (first.tolist(), second.tolist(), third.tolist()) == ([10] * 64, [5] * 64, [5] * 32 + [0] * 32)
    with pytest.raises(ArgumentError, match=r"grid .* is \(0, 1, 1\)"):
        kernel.prepare((0, 1, 1), 32, jit.Later(0))


def test_a_variant_is_loaded_once(device):
    gpu = jit.gpu_for(device)
    values = torch.zeros(32, dtype=torch.int32, device=device)
    for step in (1, 2, 1):
        gpu.kernel(INCREMENT, STEP=step).launch(1, 32, values)
    assert values.tolist() == [4] * 32
    assert gpu.kernel(INCREMENT, STEP=1) is gpu.kernel(INCREMENT, STEP=1)


def test_new_threads_share_a_kernel(device):
    counters = [torch.zeros(64, dtype=torch.int32, device=device) for _ in range(4)]

    def count(values):
        for _ in range(200):
            jit.gpu_for(device).kernel(INCREMENT, STEP=3).launch(2, 32, values)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, counters))
    assert torch.cat(counters).tolist() == [600] * 256


@pytest.mark.gpu
def test_resources_are_reported(device):
    echo(device)
    resources = jit.gpu_for(device).kernel(ECHO).resources
    assert 0 < resources.registers <= 255
    assert (resources.local_bytes, resources.static_shared_bytes, resources.max_threads) == (0, 0, 256)


@pytest.mark.gpu
def test_a_launch_joins_the_current_stream(device):
    kernel = jit.gpu_for(device).kernel(INCREMENT, STEP=1)
    values = torch.zeros(32, dtype=torch.int32, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        values.fill_(5)
        kernel.launch(1, 32, values)
    torch.cuda.synchronize()
    assert values.tolist() == [6] * 32


@pytest.mark.gpu
def test_a_kernel_is_first_compiled_and_loaded_during_capture(device, cache_folder):
    step = random.randrange(1000, 100_000)
    values = torch.zeros(1024, dtype=torch.int32, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            jit.gpu_for(device).kernel(INCREMENT, STEP=step).launch(8, 128, values, shared=64 << 10)
    assert not values.any()
    graph.replay()
    graph.replay()
    assert values.tolist() == [20 * step] * 1024


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current(device):
    assert echo(torch.device("cuda", 1)) == echo(device)
    assert torch.cuda.current_device() == device.index
