"""The HIP back end, against a mock of HIP's two libraries."""

import ctypes
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.emulator import build
from warpsmith import jit
from warpsmith.errors import DeviceError
from warpsmith.jit import devices, health, hip
from warpsmith.jit.health import PROBE

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="the real libraries are loaded")

STREAM = 0x7F00_0000_1000  # too long for a C int
CARD = {"name": "RX 6800 XT", "gcnArchName": "gfx1030", "warp_size": 32, "multi_processor_count": 36}


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """As PyTorch leaves them: the runtime is loaded, and the compiler may only lie beside it."""
    runtime = tmp_path_factory.mktemp("rocm lib") / "libamdhip64.so.6"
    runtime.write_bytes(
        build.compiled("mock", [Path(__file__).with_name("mock_hip.cpp")], ["-fvisibility=default"], [])
    )
    runtime.with_name("libhiprtc.so").symlink_to(runtime)
    library = ctypes.CDLL(str(runtime))
    library.mock_journal.restype = ctypes.c_char_p
    return library


@pytest.fixture
def rocm(library, monkeypatch, tmp_path):
    card = SimpleNamespace(**CARD, L2_cache_size=4 << 20, total_memory=16e9)
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    monkeypatch.setattr(devices, "_gpus", {})
    capturing, broken = (ctypes.c_bool.in_dll(library, f"mock_{name}") for name in ("capturing", "broken"))
    capturing.value = broken.value = False
    library.mock_journal()
    yield SimpleNamespace(
        card=card, capturing=capturing, broken=broken, journal=lambda: library.mock_journal().decode()
    )
    assert ctypes.c_int.in_dll(library, "mock_programs").value == 0


def open_gpu(index=0):
    return jit.gpu_for(torch.device("cuda", index))


def test_facts(rocm):
    rocm.card.gcnArchName = "gfx1100:xnack-"
    gpu = open_gpu()
    assert (gpu.arch, gpu.num_sms, gpu.shared_bytes) == ("gfx1100", 36, 65536)
    assert (gpu.has_tensor_cores, gpu.has_pdl) == (False, False)


@pytest.mark.parametrize(
    ("arch", "lanes", "message"), [("gfx942:sramecc+", 64, "gfx942, with waves of 64"), ("gfx1010", 32, "dot product")]
)
def test_other_cards_are_refused(rocm, arch, lanes, message):
    rocm.card.gcnArchName, rocm.card.warp_size = arch, lanes
    with pytest.raises(DeviceError, match=message):
        open_gpu()


def test_a_kernel_is_compiled_once_for_its_card(rocm):
    kernel = open_gpu().kernel(PROBE, READER="Widened<A, 32>")
    given = {f'#include "{PROBE}"', "--offload-arch=gfx1030", "-DREADER=Widened<A, 32>", "-DWS_PORTABLE=true"}
    assert given <= set(rocm.journal().splitlines())
    assert kernel.resources == (40, 8, 1024, 65536 - 1024, 256)
    assert kernel.resident_blocks(64, 16320) == 4
    open_gpu(1).kernel(PROBE, READER="Widened<A, 32>")
    assert rocm.journal() == ""


@pytest.mark.parametrize(("index", "capturing"), [(0, False), (0, True), (1, True)])
def test_a_launch_is_on_its_own_gpus_current_stream(rocm, index, capturing):
    rocm.capturing.value = capturing
    gpu, x, y = open_gpu(index), torch.empty(1), torch.empty(1)
    gpu.kernel(PROBE).launch((5, 6), 64, x, y, shared=48)
    launch = f"grid 5 6 1, block 64 1 1, shared 48, stream {STREAM + index:#x}"
    assert f"{launch}, arguments {x.data_ptr():#x} {y.data_ptr():#x}" in rocm.journal()
    open_gpu(0).kernel(PROBE).launch(1, 32, x, y)
    assert (gpu.current_index(), rocm.journal()[-7:]) == (0, "mode 0\n"), "the thread should be as it was"


def test_failures_say_what_failed(rocm, tmp_path):
    kernel = open_gpu().kernel(PROBE)
    with pytest.raises(DeviceError, match=r"hipModuleGetFunction failed: refused \(500\)"):
        open_gpu().kernel(Path(shutil.copy(PROBE, tmp_path / "misnamed.cu")))
    rocm.broken.value = True
    with pytest.raises(DeviceError, match=r"launching probe\.cu.*invalid argument"):
        kernel.launch(1, 32, None, None)
    with pytest.raises(DeviceError, match=r"(?s)could not compile probe\.cu.*gfx1030.*no such type$"):
        open_gpu().kernel(PROBE, OTHER=1)


def test_missing_libraries(rocm, monkeypatch, tmp_path):
    monkeypatch.setattr(hip, "_loaded", lambda _: None)
    with pytest.raises(DeviceError, match="ROCm build of PyTorch"):
        hip.runtime.__wrapped__()
    monkeypatch.setattr(hip, "_runtime_path", lambda: tmp_path / "libamdhip64.so")
    with pytest.raises(DeviceError, match=r"libhiprtc\.so is not in"):
        hip.compiler.__wrapped__()
    with pytest.raises(DeviceError, match="cannot be used"):
        hip.runtime.__wrapped__()


def test_doctor(rocm, monkeypatch):
    monkeypatch.setattr(health, "_check_launch", lambda *_: health.Finding("Launch", "ok", ""))  # it needs memory
    findings = {finding.subject: finding for finding in health.examine(torch.device("cuda", 0))}
    assert list(findings) == ["PyTorch", "GPU", "hiprtc", "AMD", "Cache", "Tuning", "Launch"]
    assert "no tensor cores" in findings["GPU"].text
    assert findings["hiprtc"][1:] == ("ok", "of ROCm 6.4, compiles for gfx1030")
    rocm.broken.value, rocm.card.gcnArchName = True, "gfx1031"
    assert ("hiprtc", "fault") in [finding[:2] for finding in health.examine(torch.device("cuda", 1))]
