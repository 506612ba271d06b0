"""Checks of everything that a launch depends on, each with what to do if it falls short."""

import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from warpsmith.errors import DeviceError, FileError
from warpsmith.jit import cache, cpu, hiprtc, nvrtc, tables
from warpsmith.jit.devices import gpu_for
from warpsmith.jit.gpu import Gpu
from warpsmith.jit.tuning import chip
from warpsmith.jit.variant import Variant

PROBE = Path(__file__).with_name("probe.cu")


class Finding(NamedTuple):
    """A "note" limits Warpsmith, which still runs; a "fault" stops it on the device in question."""

    subject: str
    verdict: Literal["ok", "note", "fault"]
    text: str


def examine(device: torch.device) -> Iterator[Finding]:
    yield Finding("PyTorch", "ok", f"{torch.__version__}, on Python {platform.python_version()}")
    try:
        gpu = gpu_for(device)
    except DeviceError as error:
        gpu = None
        yield Finding("GPU", "fault", str(error))
    else:
        yield _describe(gpu, device) if gpu else _explain_absence()
    compiler = _check_hiprtc(gpu) if torch.version.hip else _check_compiler(gpu)
    yield compiler
    if gpu and torch.version.hip:
        yield Finding("AMD", "note", "this back end has never run on AMD hardware; docs/guide/amd.md has a test")
    elif gpu and device.type == "cuda" and compiler.verdict == "ok":
        yield _check_driver()
    if gpu is None:
        yield _check_host_compiler()
    yield _check_cache()
    yield _check_tuning(gpu)
    if gpu and compiler.verdict == "ok":
        yield _check_launch(gpu, device)


def _describe(gpu: Gpu, device: torch.device) -> Finding:
    facts = [gpu.name, gpu.arch, f"{gpu.num_sms} multiprocessors"]
    if device.type == "cuda":
        facts.append(f"{torch.cuda.get_device_properties(device).total_memory / 1e9:.0f} GB")
    facts += [
        f"{gpu.l2_bytes >> 20} MB of L2",
        f"{gpu.shared_bytes >> 10} KB of shared memory a block",
        "dependent launch" if gpu.has_pdl else "no dependent launch",
        "tensor cores" if gpu.has_tensor_cores else "the portable path, with no tensor cores",
    ]
    if gpu.restricted:
        facts.append("restricted by a switch")
    return Finding("GPU", "ok", f"{device}: {', '.join(facts)}")


def _explain_absence() -> Finding:
    if torch.cuda.is_available():
        advice = "`--device cuda` checks the GPU"
    elif torch.version.hip:
        advice = (
            "this PyTorch is built for ROCm and sees no GPU. Check that `rocminfo` lists one, that you may open "
            "/dev/kfd, and that HIP_VISIBLE_DEVICES does not hide it"
        )
    elif not torch.version.cuda:
        advice = "this PyTorch is built without CUDA. For a GPU, install a CUDA or a ROCm build (pytorch.org)"
    elif not shutil.which("nvidia-smi"):
        advice = "there is no NVIDIA driver. For an NVIDIA GPU, install one, or give the container the GPU"
    else:
        advice = (
            f"PyTorch sees no GPU. Check that `nvidia-smi` lists one and shows CUDA {torch.version.cuda} or "
            "newer, and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    return Finding("GPU", "note", f"none in use, so models run on the CPU; {advice}")


def _check_compiler(gpu: Gpu | None) -> Finding:
    arch = gpu.arch if gpu and gpu.arch.startswith("sm_") else "sm_80"
    try:
        major, minor = nvrtc.version()
        nvrtc.cubin(Variant.of(PROBE, {}), arch)
    except DeviceError as error:
        return Finding("NVRTC", "fault", str(error)) if gpu else Finding("NVRTC", "note", f"{error} (GPUs only)")
    return Finding("NVRTC", "ok", f"{major}.{minor}, compiles for {arch}")


def _check_hiprtc(gpu: Gpu | None) -> Finding:
    arch = gpu.arch if gpu else "gfx1030"
    try:
        hiprtc.code_object(Variant.of(PROBE, {}), arch)
    except DeviceError as error:
        return Finding("hiprtc", "fault", str(error)) if gpu else Finding("hiprtc", "note", f"{error} (GPUs only)")
    return Finding("hiprtc", "ok", f"of ROCm {torch.version.hip}, compiles for {arch}")


def _check_driver() -> Finding:
    from warpsmith.jit import nvidia

    try:
        nvidia.check_driver()
    except DeviceError as error:
        return Finding("Driver", "fault", str(error))
    major, minor = nvidia.driver_version()
    return Finding("Driver", "ok", f"CUDA {major}.{minor}")


def _check_host_compiler() -> Finding:
    try:
        return Finding("C++", "ok", f"{cpu.find_compiler()} compiles the CPU's kernels")
    except DeviceError as error:
        return Finding("C++", "note", f"{error}, so the CPU runs slowly; install g++ or clang++, or set CXX")


def _check_cache() -> Finding:
    folder = cache.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"room")
        sizes = [entry.stat().st_size for entry in folder.glob(f"*{cache.SUFFIX}")]
    except OSError as error:
        return Finding(
            "Cache",
            "note",
            f"cannot write to {folder} ({error.strerror}), so every run compiles its kernels again; "
            "set WARPSMITH_CACHE to a folder that can be written",
        )
    entries = "1 kernel" if len(sizes) == 1 else f"{len(sizes)} kernels"
    return Finding("Cache", "ok", f"{folder}: {entries}, {sum(sizes) / 1e6:.1f} MB; safe to delete")


def _check_tuning(gpu: Gpu | None) -> Finding:
    path = tables.users_path()
    try:
        table = tables.read(path)
    except FileError as error:
        return Finding("Tuning", "note", f"{error}. Until then it is ignored")
    counts = "; ".join(f"{len(entries)} for {name}" for name, entries in table.items())
    text = f"{path} has tile choices: {counts}" if table else f"no table of your own at {path}"
    if gpu is None:
        return Finding("Tuning", "ok", text)
    shipped = len(tables.read(tables.SHIPPED).get(chip(gpu), {}))
    advice = "" if chip(gpu) in table or torch.version.hip else "; `warpsmith optimize --tune` measures your own"
    return Finding("Tuning", "ok", f"{text}. Warpsmith ships {shipped or 'none'} for {chip(gpu)}{advice}")


def _check_launch(gpu: Gpu, device: torch.device) -> Finding:
    values = torch.arange(4 * 32, dtype=torch.float32).view(4, 32)
    try:
        sums = torch.zeros(4, device=device)
        gpu.kernel(PROBE).launch(4, 32, values.to(device), sums)
        right = torch.equal(sums.cpu(), values.sum(1))
    except (DeviceError, RuntimeError) as error:  # PyTorch reports a GPU's failures as the latter
        return Finding("Launch", "fault", str(error))
    if not right:
        tool = "rocm-smi" if torch.version.hip else "nvidia-smi -q"
        return Finding("Launch", "fault", f"a test kernel gave a wrong answer; check the GPU with `{tool}`")
    return Finding("Launch", "ok", "a test kernel gave the right answer")
