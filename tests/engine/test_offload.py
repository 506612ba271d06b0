"""Models that do not fit, through `load`."""

import json
import logging
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import warpsmith as ws
from tests.checkpoints import write_checkpoint
from tests.emulator import EMULATOR
from tests.engine.helpers import load_engine, prompts_of
from tests.loading import planned
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine import memory_plan, swapper
from warpsmith.engine.config import DECODE_BUCKETS, EngineConfig
from warpsmith.engine.speculate.options import Speculation
from warpsmith.errors import ArgumentError, CapacityError
from warpsmith.jit.devices import standing_in
from warpsmith.model import CacheSize, OffloadPlan, cache_specs, folded_bytes, load_decoder, plan_load
from warpsmith.model.memory import rope_bytes

CPU = torch.device("cpu")
SIZES = {"context": 96, "cache_tokens": 96}


def cap_for(folder, device, share, quantize=None):
    """The cap that leaves room for about this share of the experts."""
    load = planned(folder, quantize, device)
    spec, offload = load.spec, OffloadPlan.of(load)
    cache = CacheSize(3, 4).nbytes(cache_specs(spec, load.dtype, load.dtype)) + rope_bytes(spec, 96)
    weights = load.nbytes - (1 - share) * offload.replaced_bytes
    weights += folded_bytes(load)
    return int(
        memory_plan.DRIVER_BYTES[device.type]
        + memory_plan.WORKING_BYTES[device.type]
        + cache
        + weights
        + offload.device_bytes
    )


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen3_moe", None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("qwen3_5_moe_text", "Q8_0"), ("gpt_oss", "MXFP4")]),
    ],
)
def test_a_cap_changes_no_bit(tmp_path, device, launches, monkeypatch, caplog, family, quantize):
    folder = write_checkpoint(tmp_path, family, dtype=torch.bfloat16, num_hidden_layers=4)
    monkeypatch.setattr(swapper, "ROUND_STEPS", 3)
    [prompt], results = prompts_of(70), []
    for cap in None, cap_for(folder, device, 0.3, quantize):
        engine = load_engine(folder, device, quantize=quantize, cap=cap, **SIZES)
        [done] = engine.generate([prompt], max_tokens=10, ignore_eos=True, logprobs=2)
        results.append((done.token_ids, done.logprobs, engine.logits(prompt[:5]).tolist()))
        assert ({"gather_experts", "swap_experts"} <= set(launches)) == (cap is not None)
        assert ("are in host memory" in caplog.text) == (cap is not None)
    assert results[0] == results[1]


@pytest.mark.slow
def test_layers_in_different_formats_have_a_pool_each(tmp_path, device):
    load = planned(write_checkpoint(tmp_path, dtype=torch.bfloat16, num_hidden_layers=4), "Q8_0", device)
    odd = {name: "MXFP4" for name in load.quant.formats if name.role == "moe.down" and name.layer % 2}
    load = replace(load, quant=replace(load.quant, formats=load.quant.formats | odd))
    offloads = None, replace(OffloadPlan.of(load), share=0.5)
    resident, offloaded = (load_decoder(load, device, offload=offload) for offload in offloads)
    assert len(offloaded.pools) == 2
    for tokens in 1, 70:
        x = torch.randn(tokens, 128, generator=torch.Generator().manual_seed(0)).to(device)
        for one, other in zip(resident.layers, offloaded.layers, strict=True):
            assert torch.equal(one.ffn.forward(x, None, ()), other.ffn.forward(x, None, ()))


@pytest.mark.parametrize(
    ("family", "quantize"), [("qwen3_moe", None), ("qwen2_moe", None), ("gemma4_text", None), ("gpt_oss", "MXFP4")]
)
def test_loading_allocates_what_was_planned(tmp_path, monkeypatch, family, quantize):
    folder = write_checkpoint(tmp_path, family, tokenizer=False, dtype=torch.bfloat16, num_hidden_layers=4)
    empty, sizes = torch.empty, []

    def noting(*shape, **options):
        made = empty(*shape, **options)
        sizes.extend([made.nbytes] if made.dtype == torch.uint8 and made.ndim <= 2 and made.is_cpu else [])
        return made

    with standing_in(EMULATOR, CPU):
        load = planned(folder, quantize)
        offload = replace(OffloadPlan.of(load), share=0.5)
        monkeypatch.setattr(torch, "empty", noting)
        load_decoder(load, CPU, offload=offload)
    others = load.nbytes - offload.replaced_bytes
    others += folded_bytes(load)
    padding = 2 * 256 * (len(load.definitions) + 3 + 4 * (family == "qwen3_moe"))  # its folded routers
    assert sum(sizes) == others + offload.device_bytes + offload.host_bytes + padding


# ---- What goes where, at full size


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """By default for Qwen3-30B in IQ4_XS on a GPU, with the bytes that the result takes there."""
    monkeypatch.setattr(memory_plan, "fits_on_host", lambda size: size < 15e9)
    for table in memory_plan.WORKING_BYTES, memory_plan.DRIVER_BYTES, memory_plan.GRAPH_LAYER_BYTES:
        monkeypatch.setitem(table, "cpu", table["cuda"])

    def plan(cap=None, context=None, cache_tokens=None, free=80e9, model="qwen3-30b", quantize="IQ4_XS", mode="off"):
        longest = {} if model == "qwen3-30b" else {"max_position_embeddings": 262144}
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model] | longest))
        checkpoint = open_checkpoint(tmp_path, random_weights=True)
        monkeypatch.setattr(memory_plan, "free_bytes", lambda device: int(free))
        spec, load = checkpoint.spec, plan_load(checkpoint, CPU, quantize)
        made = memory_plan.plan_memory(
            load,
            CPU,
            EngineConfig(decode_buckets=DECODE_BUCKETS),
            context=context,
            cache_tokens=cache_tokens,
            cache_dtype=load.dtype,
            cap=cap and int(cap),
            speculation=Speculation(mode),
        )
        taken = load.nbytes + rope_bytes(spec, made.context)
        taken += folded_bytes(load)
        taken += made.cache.nbytes(cache_specs(spec, load.dtype, load.dtype)) + memory_plan.WORKING_BYTES["cuda"]
        return made, taken + (made.offload.device_bytes - made.offload.replaced_bytes if made.offload else 0)

    with standing_in(EMULATOR, CPU):
        yield plan


def test_a_cap_is_filled_and_not_passed(plan):
    generator = np.random.default_rng(0)
    for cap in generator.uniform(7e9, 30e9, 12):
        context = [None, 1000, 20_000][generator.integers(3)]
        made, taken = plan(cap, context)
        assert taken + memory_plan.DRIVER_BYTES["cuda"] <= cap
        assert made.context == (context or made.context)
        if made.offload:
            assert taken + memory_plan.DRIVER_BYTES["cuda"] > cap - 10e6


def test_a_small_card_needs_no_cap_and_is_told_what_went_where(plan, caplog):
    made, taken = plan(free=11e9)
    assert 10.99e9 < taken <= 11e9
    absent = 48 * 128 - made.offload.resident.total()
    assert f"{absent:,} of its 6,144 experts ({made.offload.host_bytes / 1e9:.2f} GB) are in host memory" in caplog.text
    assert f"a cache of {made.context:,} tokens" in caplog.text


@pytest.mark.parametrize("memory", [{"free": 11e9}, {"cap": 12e9}, {"cap": 22e9}])
def test_room_is_left_for_the_graphs_of_rounds(plan, memory):
    """Lookup has 72 graphs of the whole model, each with about 500 kernels of 10 KB."""
    (_, without), (_, taken) = plan(**memory), plan(**memory, mode="auto")
    assert 0.36e9 < without - taken < 0.5e9


def test_a_model_that_fits_keeps_its_experts(plan, caplog):
    assert plan()[0] == plan(200e9)[0]._replace(cache=plan()[0].cache)
    assert plan(free=24e9)[0].offload is None
    assert not caplog.text


def test_experts_make_room_for_a_context_that_was_asked_for(plan):
    assert plan(free=21e9)[0].offload is None
    assert plan(context=40_000, free=21e9)[0].offload is not None


@pytest.mark.parametrize(("model", "quantize"), [("qwen3.5-35b", "IQ4_XS"), ("gemma4-26b", "MXFP4")])
@pytest.mark.parametrize("cap", [16e9, 16 * 2**30 - 0.5e9])
def test_the_default_context_on_a_16_gb_card_suits_an_agent(plan, model, quantize, cap):
    made, taken = plan(cap, model=model, quantize=quantize)
    assert made.context == 65536
    assert taken + memory_plan.DRIVER_BYTES["cuda"] <= cap


def test_a_model_that_barely_fits_keeps_its_experts_if_the_host_cannot_take_them(plan, monkeypatch, caplog):
    assert plan(free=18e9)[0].context > 30_000
    short = int(re.search(r"With a context of (\d+), all would be on the GPU", caplog.text)[1])
    assert plan(context=short, free=18e9)[0].offload is None
    monkeypatch.setattr(memory_plan, "fits_on_host", lambda size: False)
    made, _ = plan(free=18e9)
    assert (made.context, made.offload) == (short, None)
    assert "Ask for a longer context" in caplog.text


def test_a_gpu_with_the_hosts_memory_leaves_most_of_it(plan, monkeypatch):
    monkeypatch.setattr(memory_plan, "_shares_host_memory", lambda device: True)
    made, taken = plan(free=120e9, model="qwen3.5-35b")
    assert (made.context, made.offload) == (262144, None)
    assert taken < 46e9
    assert plan(free=24e9, model="qwen3.5-35b")[0].context >= 65536
    assert plan(cache_tokens=4_000_000, free=120e9, model="qwen3.5-35b")[0].cache.pages == 125_000


@pytest.mark.parametrize(("integrated", "free"), [(True, 100e9), (False, 2e9)])
def test_cached_files_count_as_free_on_such_a_gpu(monkeypatch, integrated, free):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2e9, 128e9))
    monkeypatch.setattr(memory_plan.psutil, "virtual_memory", lambda: SimpleNamespace(available=100e9))
    assert memory_plan.free_bytes(torch.device("cuda", 0)) == free


@pytest.mark.parametrize(("cap", "fraction"), [(12.7e9, 13 / 80), (200e9, 1)])
def test_a_commands_cap_limits_pytorchs_allocator(monkeypatch, cap, fraction):
    fractions = []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1e9)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (70e9, 80e9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda value, device: fractions.append(value))
    memory_plan.hold_gpu_memory(torch.device("cuda", 0), int(cap))
    assert fractions == [pytest.approx(fraction)]


def test_a_default_cache_leaves_most_of_the_room_to_experts(plan, monkeypatch):
    monkeypatch.setattr(memory_plan, "fits_on_host", lambda size: True)
    made, taken = plan(free=3e9)
    cache = made.cache.pages * 32 * 96 * 1024
    assert 2.9 < (made.offload.device_bytes - 2 * made.offload.layer_bytes) / cache < 3.3
    assert 0 < made.context < memory_plan.AGENT_TOKENS
    assert taken <= 3e9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cap": 2e9}, "gpu_memory of 2.00 GB, .* and even with its experts in host memory, the model needs 1.60"),
        ({"cap": 5e9, "context": 40_000}, "gpu_memory of 5.00 GB, .* context is 40000, .* at most"),
        ({"free": 3.2e9}, r"needs 15\.\d\d GB of host memory"),
    ],
)
def test_what_cannot_fit_says_why(plan, options, message):
    with pytest.raises(CapacityError, match=message):
        plan(**options)


# ---- The argument


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("16GB", 16 * 10**9),
        (" 16 gb ", 16 * 10**9),
        ("16G", 16 * 10**9),
        ("14.5GiB", 29 * 2**29),
        ("8.25GB", 8_250_000_000),
        ("12288MiB", 12 * 2**30),
        ("16000000000", 16 * 10**9),
        (2**34, 2**34),
        (16e9, 16 * 10**9),
        (np.int64(2**34), 2**34),
    ],
)
def test_sizes(value, size):
    assert memory_plan.check_gpu_memory(value) == size


@pytest.mark.parametrize(
    "value", ["", "GB", "16", 16, 0.9, "16 GBs", "-1GB", "0GB", "1,5GB", "80%", -1, True, float("nan"), np.inf, [16]]
)
def test_what_is_no_size_is_refused_before_any_file_is_read(value):
    with pytest.raises(ArgumentError, match=r"gpu_memory is .* such as '16GB'"):
        ws.load("no/such-model", gpu_memory=value)


def test_on_the_cpu_a_cap_has_no_effect(folder, caplog):
    with caplog.at_level(logging.WARNING):
        capped = ws.load(folder, device="cpu", gpu_memory="1MB")
    assert "gpu_memory has no effect" in caplog.text
    assert torch.equal(capped.logits([1, 2, 3]), ws.load(folder, device="cpu").logits([1, 2, 3]))


@pytest.mark.gpu
@pytest.mark.slow
def test_at_full_size_the_peak_stays_under_the_cap(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-30b"]))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    engine = ws.load(tmp_path, random_weights=True, quantize="IQ4_XS", gpu_memory="12GB")
    engine.core.warm_up()
    engine.generate(prompts_of(8192), max_tokens=200, ignore_eos=True)
    assert engine.core.runner.decoder.pools[0].moves > 0
    assert torch.cuda.max_memory_reserved() - before < 12e9 - memory_plan.DRIVER_BYTES["cuda"]
