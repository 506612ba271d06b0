import math
from pathlib import Path

import pytest
import torch

from warpsmith import progress
from warpsmith.errors import ArgumentError, DeviceError, FileError
from warpsmith.jit import nvrtc
from warpsmith.jit.signature import read_parameters
from warpsmith.jit.variant import Variant


@pytest.fixture
def source(tmp_path, cache_folder):
    folder = tmp_path / "a földer"
    folder.mkdir()
    (folder / "outer.cuh").write_text('#include "inner.cuh"\n')
    (folder / "inner.cuh").write_text("constexpr int kValue = 1;\n")
    (folder / "unused.cuh").write_text("")
    (folder / "fill.cu").write_text('#include "outer.cuh"\nextern "C" __global__ void fill(int* x) { *x = kValue; }\n')
    return folder / "fill.cu"


def cubin(source, arch="sm_80", **constants):
    return nvrtc.cubin(Variant.of(source, constants), arch)


def test_what_makes_a_new_entry(source, cache_folder, monkeypatch):
    def entries_after_compiling(**options):
        cubin(source, **options)
        return len(list(cache_folder.iterdir()))

    assert entries_after_compiling() == 1
    source.with_name("unused.cuh").write_text("// changed\n")
    assert entries_after_compiling() == 1
    source.with_name("inner.cuh").write_text("constexpr int kValue = 2;\n")
    assert entries_after_compiling() == 2
    assert entries_after_compiling(FIRST=1, SECOND=2) == entries_after_compiling(SECOND=2, FIRST=1) == 3
    assert entries_after_compiling(FIRST=True, SECOND=2) == 4
    assert entries_after_compiling(arch="sm_90a") == 5
    monkeypatch.setattr(nvrtc, "_OPTIONS", (*nvrtc._OPTIONS, "--fmad=false"))
    assert entries_after_compiling() == 6
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert entries_after_compiling() == 7


def test_progress_shows_only_when_it_compiles(source, capsys):
    with progress.shown():
        assert cubin(source) == cubin(source)
    assert capsys.readouterr().err.count("Compiling fill") == 1


def test_an_error_carries_the_compilers_log(source, cache_folder):
    source.with_name("inner.cuh").write_text("\nconstexpr int kValue = missing;\n")
    with pytest.raises(DeviceError, match=r"(?s)fill.cu\(WIDTH=8\) for sm_80.*inner.cuh\(2\).*missing"):
        cubin(source, WIDTH=8)
    assert not cache_folder.exists()


def test_a_gpu_that_nvrtc_does_not_know(source):
    with pytest.raises(DeviceError, match=r"cannot compile for sm_999; install a PyTorch"):
        cubin(source, arch="sm_999")


def test_a_later_chip_gets_the_code_of_an_earlier_one_of_its_generation(source):
    assert cubin(source, arch="sm_129") == cubin(source, arch="sm_121")


def test_a_missing_source(source):
    with pytest.raises(FileError, match=r"absent\.cu"):
        cubin(source.with_name("absent.cu"))


def test_constants_keep_their_types_and_values(source):
    source.with_name("inner.cuh").write_text("""
        #include "device.cuh"
        using namespace ws;
        static_assert(kSame<ELEMENT, bf16> && sizeof(VECTOR) == 32 && FLAG && 1 - COUNT == 4);
        static_assert(kSame<decltype(SMALL), float> && SMALL == 1e-6f && WHOLE == 7 && LIMIT < -3e38f);
        constexpr int kValue = 0;
    """)
    constants = {"ELEMENT": torch.bfloat16, "VECTOR": "Vector<float, 8>", "FLAG": True, "COUNT": -3}
    assert cubin(source, **constants, SMALL=1e-6, WHOLE=7.0, LIMIT=-math.inf).startswith(b"\x7fELF")


@pytest.mark.parametrize("value", [None, math.nan, torch.complex64, [1]])
def test_a_constant_with_no_spelling(source, value):
    with pytest.raises(ArgumentError, match="the kernel constant WIDTH is"):
        cubin(source, WIDTH=value)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_the_parameters_are_read_from_the_cubin(arch):
    parameters = read_parameters(cubin(Path(__file__).with_name("echo.cu"), arch))
    assert [parameter.layout for parameter in parameters] == ["?", "P", "i", "2q", "f", "q", "P", "i"]


def test_a_parameter_that_python_cannot_pass(source):
    source.write_text('extern "C" __global__ void fill(double x) {}\n')
    with pytest.raises(DeviceError, match="a parameter is a pointer"):
        cubin(source)
