"""Which problems a plan comes to. Nothing here is compiled."""

import itertools

import pytest
import torch

from tests.checkpoints import FAMILIES, write_checkpoint
from tests.facts import h100
from tests.ggufs import convert
from tests.loading import planned
from tests.model.test_gguf import MIXED, WIDE
from tests.optimizer.autotune.sweep import targets_of
from warpsmith.errors import FileError
from warpsmith.jit import tables, tuning
from warpsmith.jit.devices import standing_in
from warpsmith.model import CacheSize, load_decoder
from warpsmith.ops.batch import ForwardBatch
from warpsmith.optimizer.autotune.cases import Linear, Moe
from warpsmith.optimizer.autotune.discover import DryRunGpu
from warpsmith.optimizer.autotune.options import SHIPPED_PLAN
from warpsmith.optimizer.plan import read_plan

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _on_an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with standing_in(h100(), CPU):
        yield


def plan_of(folder, *entries, more=""):
    (folder / "PLAN.md").write_text("---\ntune:\n" + "".join(f"  - {entry}\n" for entry in entries) + f"{more}\n---\n")
    return read_plan(folder / "PLAN.md")


def keys(targets):
    return {(target.problem.kernel, target.problem.key) for target in targets}


def test_every_shipped_entry_is_a_case_that_takes_it_and_the_search_starts_there(caplog):
    others = [
        Moe(experts=128, top_k=8, hidden=2048, inner=768, format="FP8", tokens=(1, 32)),
        Moe(experts=128, top_k=8, hidden=2048, inner=768, format="Q4_K", tokens=(1, 32)),
        Moe(experts=8, top_k=2, hidden=4096, inner=14336, tokens=(1, 8, 64)),
        Moe(experts=256, top_k=8, hidden=2048, inner=512, shared=512, format="IQ4_XS", tokens=(8,)),
        Linear(rows=5120, width=2048, tokens=(16, 64)),
        Linear(rows=(256, 1), width=2048, norm=True),
    ]
    targets = [*read_plan(SHIPPED_PLAN).targets.values(), *targets_of(others, CPU)]
    choices = {(choice.kernel, choice.key): choice for target in targets for choice in target.choices}
    for key, entry in tables.read(tables.SHIPPED)[tuning.chip(h100())].items():
        assert {name: getattr(choices[key].config, name) for name in entry} == entry
    assert all(target.admits(target.choices[0].entry) for target in targets)
    assert not caplog.text


@pytest.mark.parametrize("hopper", [False, True])
def test_the_shipped_plan_tunes_only_the_kernels_that_ops_launch(hopper):
    with standing_in(h100(hopper=hopper), CPU):
        kernels = {kernel for kernel, _ in keys(read_plan(SHIPPED_PLAN).targets.values())}
    decoding = {
        f"{schedule}_{half}" for schedule in ("gemv", "imma", "skinny") for half in ("linear", "gate_up", "down")
    }
    prompts = {"gemm_linear", "hopper_attention"} if hopper else {"prefill_attention"}
    assert kernels == {*decoding, "decode_attention", "grouped_gemm_gate_up", "grouped_gemm_down", *prompts}


def asked_by_the_engine(model, quantize, counts):
    gpu = DryRunGpu.like(h100())
    choices = tuning.on_trial(gpu, {})
    with standing_in(gpu, CPU):
        decoder = load_decoder(planned(model, quantize), CPU)
        for count in counts:
            zeros = torch.zeros(count, dtype=torch.int32)
            batch = ForwardBatch(zeros, zeros[:, None], state_slots=zeros)
            decoder.logits(decoder.forward(zeros, batch, decoder.new_cache(CacheSize(1, 1))))
    return {(choice.kernel, choice.key) for choice in choices}


@pytest.mark.parametrize(("family", "quantize"), list(zip(FAMILIES, itertools.cycle([None, "Q8_0"]))))
def test_a_model_comes_to_just_the_cases_that_decoding_it_asks_for(tmp_path, family, quantize):
    model = write_checkpoint(tmp_path / "model", family, tokenizer=False)
    plan = plan_of(tmp_path, f"{{kind: model, model: model, quantize: {quantize or '~'}, tokens: [1, 2, 32]}}")
    assert keys(plan.targets.values()) == asked_by_the_engine(model, quantize, (1, 2, 32))


def test_so_does_a_file_of_mixed_formats(tmp_path):
    wide = convert(write_checkpoint(tmp_path / "wide", **WIDE))
    model = wide.quantized(lambda name: MIXED.get(name[:-7]))[0].write(tmp_path / "mixed.gguf")
    found = keys(plan_of(tmp_path, "{kind: model, model: mixed.gguf, tokens: [1, 8]}").targets.values())
    assert found == asked_by_the_engine(model, None, (1, 8))
    assert ("gemv_down", "Packed<Q5_1> 2x2x256x256 normed") in found


def test_activations_staged_twice_leave_no_room_for_the_largest_teams():
    entry = {"rows": 1, "warps_per_row": 8, "warps": 16, "loads_in_flight": 1}
    layers = (Moe(experts=64, top_k=6, hidden=hidden, inner=384, shared=768) for hidden in (5504, 5760))
    assert [targets_of([layer], CPU)[0].admits(entry) for layer in layers] == [True, False]


def test_token_counts_that_share_an_entry_are_workloads_of_one_problem(tmp_path):
    entries = [
        "{kind: linear, rows: 64, width: 256, tokens: [1, 4]}",
        "{kind: linear, rows: 64, width: 256, tokens: [4, 7]}",
    ]
    targets = plan_of(tmp_path, *entries).targets.values()
    tokens = {target.problem.kernel: [load.axes["tokens"] for load in target.problem.workloads] for target in targets}
    assert tokens == {"gemv_linear": [1], "skinny_linear": [4, 7]}


@pytest.mark.parametrize(
    ("entry", "more", "complaint"),
    [
        ("{kind: gemm}", "", "line 3: tune[0].kind is 'gemm'; it should be one of model, linear, moe"),
        ("{kind: linear, rows: 8}", "", "line 3: tune[0].width is missing"),
        ("{kind: linear, rows: 8, width: 8, token: 1}", "", "did you mean tokens?"),
        ("{kind: linear, rows: 8, width: 8, format: Q9}", "", "format[0] is 'Q9'; it should be one of IQ4_XS"),
        ("{kind: linear, rows: 8, width: 32, format: Q4_K}", "", "its width should be a multiple of 256, for Q4_K"),
        ("{kind: linear, rows: 8, width: 8, format: [F16, F16]}", "", "one format, or one for each"),
        ("{kind: moe, experts: 2, top_k: 3, hidden: 8, inner: 8}", "", "top_k should be at most its experts"),
        ("{kind: decode_attention, heads: 2, kv_heads: 1, width: 1024}", "", "tune[0] cannot be used: heads are 1024"),
        ("{kind: model, model: ./gone.gguf}", "", "line 3: tune[0] cannot be used"),
        ("{kind: model, model: m, quantize: Q4_K}", "", "quantize is 'Q4_K'; it should be one of"),
        ("{kind: linear, rows: 8, width: 8}", "cluster: host:1", "cannot go with a cluster"),
        ("{kind: linear, rows: 8, width: 8}", "workers: [{kind: command, run: x}]", "should have a {kind: search}"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, entry, more, complaint):
    with pytest.raises(FileError) as raised:
        plan_of(tmp_path, entry, more=more)
    assert complaint in str(raised.value)
