import dataclasses
import gc
from types import SimpleNamespace

import pytest
import torch

from tests.checkpoints import FAMILIES, write_checkpoint
from tests.loading import load_in, planned
from warpsmith.checkpoint import QuantPlan, open_checkpoint
from warpsmith.model import (
    CacheSize,
    arena,
    cache_specs,
    choose_dtype,
    load_decoder,
    memory,
    quant_plan,
)
from warpsmith.ops.attention import SelfAttention

CPU = torch.device("cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def allocated(value):
    storages = [tensor.untyped_storage() for tensor in tensors_in(value)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("model"))).spec


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_are_known_before_loading(family, tmp_path):
    plan = dataclasses.replace(planned(write_checkpoint(tmp_path, family)), quant=QuantPlan(BF16))
    decoder = load_decoder(plan, CPU, context=16)
    attentions = [layer.mixer.body.attention for layer in decoder.layers if hasattr(layer.mixer.body, "attention")]
    ropes = tuple(attention.rope for attention in attentions)
    scratch = tuple(attention.split_counters for attention in attentions if isinstance(attention, SelfAttention))
    assert allocated(ropes) == memory.rope_bytes(plan.spec, 16)
    padding = len(plan.definitions) * arena.PLANES * arena.ALIGNMENT
    assert allocated(decoder) - allocated(ropes) - allocated(scratch) == plan.nbytes + padding
    size = CacheSize(pages=3, slots=2, window_pages=1)
    assert allocated(decoder.new_cache(size)) == size.nbytes(cache_specs(plan.spec, BF16, BF16))


@pytest.mark.parametrize(
    ("machine", "stored", "free", "expected"),
    [
        ("gpu", BF16, 2**40, BF16),
        ("gpu", FP32, 2**40, BF16),
        ("gpu", FP16, 2**40, FP16),
        ("gpu", None, 2**40, BF16),
        ("gpu without tensor cores", None, 2**40, FP16),
        ("cpu", None, 2**40, FP32),
        ("cpu with bf16", BF16, 2**40, BF16),
        ("cpu with bf16", FP16, 2**40, FP32),
        ("cpu with bf16", FP32, 2**40, FP32),
        ("cpu", BF16, 2**40, FP32),
        ("cpu", BF16, 2**20, BF16),
        ("cpu", FP16, 2**20, FP16),
        ("cpu kernels", None, 2**40, BF16),
        ("cpu kernels", FP16, 2**40, FP16),
        ("cpu kernels", FP32, 2**40, FP32),
        ("cpu kernels", FP32, 2**20, BF16),
    ],
    ids=str,
)
def test_choice_of_type(spec, monkeypatch, machine, stored, free, expected):
    gpu = SimpleNamespace(has_tensor_cores=machine == "gpu") if machine.startswith("gpu") else None
    monkeypatch.setattr(quant_plan.jit, "gpu_for", lambda device: gpu)
    monkeypatch.setenv("WARPSMITH_CPU", "native" if machine == "cpu kernels" else "reference")
    monkeypatch.setattr(quant_plan, "_cpu_has_bf16", lambda: machine == "cpu with bf16")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    assert choose_dtype(dataclasses.replace(spec, dtype=stored), CPU) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("random_weights", [False, True])
def test_loading_makes_no_temporary_on_the_gpu(tmp_path, fused, random_weights):
    plan = planned(write_checkpoint(tmp_path, fused=fused), random_weights=random_weights)
    gc.collect()
    before = torch.cuda.memory_stats().get("allocated_bytes.all.freed", 0)
    decoder = load_in(BF16, plan, torch.device("cuda"))
    assert decoder.head.is_cuda
    assert torch.cuda.memory_stats()["allocated_bytes.all.freed"] == before
