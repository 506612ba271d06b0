"""What a GPU would punish is an exception in the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.emulator import EMULATOR, EmulatedGpu, KernelFault
from tests.emulator.snippets import write_kernel
from warpsmith.errors import ArgumentError, DeviceError

SHARED = "__shared__ float s[64];"
DYNAMIC = "float* s = static_cast<float*>(dynamic_shared());"


@pytest.fixture
def run(tmp_path):
    def run(body, *, wait="pdl_wait_and_launch();", grid=2, threads=64, gpu=EMULATOR):
        source = write_kernel(tmp_path, "float* x, int zero", f"const int i = threadIdx.x; {wait}\n{body}")
        x = torch.zeros(128)
        gpu.kernel(source).launch(grid, threads, x, 0, shared=256)
        return x

    return run


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[i] = x[i + 65];", "thread 63: read of 4 bytes .* outside the tensors"),
        ("x[i - 1] = 1;", "thread 0: write of 4 bytes .* outside the tensors"),
        ("x[i] = *reinterpret_cast<float*>(zero * 8ll);", "read of 4 bytes .* outside"),
        ("load_streaming(reinterpret_cast<uint128*>(x) + i);", "read of 16 bytes .* outside"),
        ("load_streaming(reinterpret_cast<uint128*>(x + 2));", "not aligned to 16"),
        ("x[i] = Vector<float, 8>::load(x + 2)[0];", "not aligned"),
        ("Vector<float, 4>{}.store(x + 1);", "not aligned"),
        ("Vector<float, 8>{}.store(x + 124);", "write of .* outside"),
        ("prefetch(x, 528);", "read of 528 bytes .* outside"),
        ("prefetch(x, 24);", "no multiple of 16"),
        ("atomic_add(reinterpret_cast<uint32*>(x) + 128, 1);", "atomic of 4 bytes .* outside"),
        (f"{DYNAMIC} s[i + 1] = 1;", "thread 63: write of 4 bytes .* outside"),
        (f"{SHARED} s[i + 1] = 1;", "the index 64 is outside its array"),
        ("x[i] = i / zero;", "division by zero"),
        ("x[i] = permute_bytes(0, 0, 8);", "bit 3"),
        ("pdl_wait_and_launch();", "second call"),
        (
            "if (i != 40) x[i] = warp_sum(1.0f);",
            "shuffle needs all 32 lanes, but thread 40 is at the kernel's end",
        ),
        ("if (i % 2) warp_max(1u); else sync_block();", "warp_max needs all 32 lanes, but .* at sync_block"),
        (f"{SHARED} s[i] = i; x[i] = s[i ^ 32];", "race in shared memory: no sync_block"),
        (f"{DYNAMIC} s[i] = i; sync_warp(); x[i] = s[i ^ 32];", "race in shared memory: no sync_block"),
        (f"{SHARED} s[i] = i; x[i] = s[i ^ 1];", "race in shared memory: no sync_warp"),
        (f"{SHARED} s[i] = i; sync_block(); x[i] = s[i ^ 32]; s[i] = 0;", "race in shared memory"),
    ],
)
def test_a_fault_is_named_with_its_line(run, body, message):
    with pytest.raises(KernelFault, match=rf"(?s){message}.*snippet\.cu:5"):
        run(body)


def test_two_different_barriers(run):
    with pytest.raises(KernelFault, match="sync_block on line 6, while thread 31 is at the one on line 5"):
        run("if (i < 32) sync_block();\nelse sync_block();")


def test_a_warp_operation_in_part_of_a_warp(run):
    with pytest.raises(KernelFault, match="sync_warp in a warp of only 8 lanes"):
        run("sync_warp();", threads=40)


def test_a_thread_that_never_waits(run):
    with pytest.raises(KernelFault, match="thread 9: the thread ended without calling pdl_wait_and_launch"):
        run("", wait="if (i == 9) return; pdl_wait_and_launch();")


def test_a_write_before_the_wait(run):
    with pytest.raises(KernelFault, match="a write before pdl_wait_and_launch"):
        run("", wait="x[i] = 1; pdl_wait_and_launch();")


def test_too_much_static_shared_memory(run):
    with pytest.raises(KernelFault, match="48 KB is the most"):
        run("__shared__ float s[12289]; s[i] = 0;")


def test_too_many_threads(run):
    with pytest.raises(ArgumentError, match="1 to 1024 threads"):
        run("", threads=1025)


def test_a_compile_error(run):
    with pytest.raises(DeviceError, match=r"snippet\.cu:5.*missing"):
        run("missing();")


@pytest.mark.parametrize("declaration", [SHARED, DYNAMIC])
def test_each_block_finds_nan_in_shared_memory(run, declaration):
    assert run(f"{declaration} x[blockIdx.x * 64 + i] = s[i]; s[i] = 1;").isnan().all()


def test_what_is_allowed_passes(run):
    body = f"""{SHARED}
        static constexpr float kTable[2] = {{1, 2}};
        s[i] = kTable[i % 2];
        sync_warp();
        x[i] = s[i ^ 1];
        if (i >= 32) return;
        sync_block();
        x[64 + i] = s[i + 32];"""
    assert run(body).tolist() == [2, 1] * 32 + [1, 2] * 16 + [0] * 32


def test_the_order_follows_the_seed(run):
    def order(seed):
        gpu = EmulatedGpu()
        gpu.seed = seed
        body = "if (i % 16 == 0) x[1 + atomic_add(reinterpret_cast<uint32*>(x), 1)] = blockIdx.x * 4 + i / 16;"
        return run(body, grid=8, gpu=gpu)[1:33].tolist()

    assert order(0) == order(0) != order(1)
    assert sorted(order(0)) == list(range(32)) != order(0)


def test_the_portable_fibers_work_too():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "allowed or barriers"]
    environment = os.environ | {"WARPSMITH_EMULATOR_PORTABLE": "1"}
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout
