import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.facts import h100, restart
from warpsmith import formats, jit
from warpsmith.errors import FileError
from warpsmith.jit import health, tables, tuning
from warpsmith.jit.devices import standing_in
from warpsmith.ops.attention.params import AttentionShape
from warpsmith.ops.attention.select import select as select_attention
from warpsmith.ops.gemm.config import gemv_heuristic, tuned_gemv

CHIP, KEY = "sm_90a, 132 SMs", ("scale", "bf16 64 one")
KNOBS = {"rows": (1, 2, 4), "warps": (4, 8), "staged": (False, True)}


class Tiles(NamedTuple):
    rows: int = 3
    warps: int = 8
    staged: bool = False
    fixed: int = 5


def fits(tiles):
    return tiles.rows * tiles.warps < 32


def tuned(gpu=None):
    return jit.tuned(gpu or h100(), *KEY, Tiles(), KNOBS, fits)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_TUNING", str(tmp_path / "own" / "tuning.json"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped.json")
    tables.add(tables.SHIPPED, CHIP, {KEY: {"warps": 4}})
    restart()
    yield tables.users_path()
    restart()


def doctors_word(gpu=None):
    with standing_in(gpu, torch.device("cpu")):
        return next(finding for finding in health.examine(torch.device("cpu")) if finding.subject == "Tuning")


def test_the_users_entry_lies_over_the_shipped_one_and_that_over_the_rule(table):
    assert tuned() == Tiles(warps=4)
    tables.add(table, CHIP, {KEY: {"rows": 4}})
    assert tuned() == Tiles(warps=4), "a process keeps the table that it started with"
    restart()
    assert tuned() == Tiles(rows=4, warps=4)
    assert tuned(h100(num_sms=114)) == tuned(h100(restricted=True)) == Tiles()


@pytest.mark.parametrize(
    "entry",
    [{"rows": 5}, {"rows": 4, "warps": 8}, {"fixed": 4}, {"gone": 1}, {"gone": None}, {"rows": True}, {"staged": 1}],
    ids=str,
)
def test_an_entry_that_does_not_fit_is_ignored_with_one_warning(table, caplog, entry):
    tables.add(table, CHIP, {KEY: entry})
    assert tuned() == tuned() == Tiles(warps=4)
    assert caplog.text.count("scale for bf16 64 one do not fit") == 1


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats(0, 8) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*Tiles._fields, "count"]), inner),
    max_leaves=4,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(entry=JSON)
def test_no_entry_leads_outside_the_knobs(table, entry):
    table.parent.mkdir(exist_ok=True)
    table.write_text(json.dumps({"version": 2, "chips": {CHIP: {KEY[0]: {KEY[1]: entry}}}}))
    restart()
    tiles = tuned()
    assert fits(tiles)
    assert list(map(type, tiles)) == [int, int, bool, int]
    assert (tiles.rows in (1, 2, 3, 4), tiles.warps in (4, 8), tiles.fixed) == (True, True, 5)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{"version": 1, "chi', "is damaged (not JSON"),
        (b"\xff\xfe\xfd", "is damaged (not JSON"),
        (b"[" * 100_000, "is damaged (not JSON"),
        (b"[]", "is damaged (its version should be"),
        (b'{"version": 1, "chips": {"a": {"b": 3}}}', "is damaged (chips should be"),
        (b'{"version": 3, "chips": []}', "has version 3, and this Warpsmith reads up to version 2"),
    ],
    ids=range(6),
)
def test_a_table_that_cannot_be_read_is_named_ignored_and_never_replaced(table, caplog, content, complaint):
    table.parent.mkdir()
    table.write_bytes(content)
    assert tuned() == tuned() == Tiles(warps=4)
    assert caplog.text.count(f"{table} {complaint}") == 1
    assert doctors_word().verdict == "note"
    assert complaint in doctors_word().text
    with pytest.raises(FileError, match="tuning table"):
        tables.add(table, CHIP, {KEY: {"rows": 1}})
    assert table.read_bytes() == content


def test_jobs_that_write_at_once_keep_each_others_entries(table):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: tables.add(table, f"chip {n % 2}", {("scale", str(n)): {"rows": n}}), range(32)))
    tables.add(table, "chip 0", {("scale", "0"): {"warps": 4}})
    entries = {case: entry for chip in tables.read(table).values() for (_, case), entry in chip.items()}
    assert entries == {str(n): {"rows": n} for n in range(32)} | {"0": {"warps": 4}}


def test_a_linked_table_stays_linked_and_keeps_what_this_version_does_not_know(table, tmp_path):
    (real := tmp_path / "dotfiles.json").write_text('\ufeff{"version": 1, "chips": {}, "note": "mine"}')
    table.parent.mkdir()
    table.symlink_to(real)
    tables.add(table, CHIP, {KEY: {"rows": 1}})
    assert table.is_symlink()
    assert json.loads(real.read_text()) == {
        "version": 2,
        "chips": {CHIP: {KEY[0]: {KEY[1]: {"rows": 1}}}},
        "note": "mine",
    }


def test_entries_for_attention_in_a_version_1_table_still_hold(table, caplog):
    kernels = {
        "decode_attention": {
            "16x1x576 values of 512 latent call one": {"warp_keys": 48, "solo_keys": 384, "splits": 16},
        },
        "hopper_attention": {"bfloat16 bfloat16 64x64": {"warps": 8, "polynomial": 2, "slack": 8}},
    }
    table.parent.mkdir(exist_ok=True)
    table.write_text(json.dumps({"version": 1, "chips": {CHIP.replace("SMs", "multiprocessors"): kernels}}))
    restart()
    gpu, dtypes = h100(), (torch.bfloat16, torch.bfloat16)
    decode = select_attention(gpu, AttentionShape(*dtypes, 16, 1, 576, 512, 64, latent=True), 1)
    assert (decode.keys_per_warp, decode.split_kv_threshold, decode.max_splits, decode.smem_stages) == (48, 384, 16, 2)
    prefill = select_attention(gpu, AttentionShape(*dtypes, 8, 8, 64, 64), None)
    assert (prefill.warps, prefill.polynomial, prefill.rescale_threshold) == (8, 2, 8)
    assert not caplog.records


@pytest.mark.parametrize(
    ("entry", "expected"),
    [({}, (8, 3)), ({"warps": 16}, (16, 0)), ({"warps": 8}, (8, 0)), ({"warps": 16, "min_blocks_per_sm": 2}, (16, 2))],
)
def test_an_entry_for_a_gemv_inherits_no_cap_on_its_registers(table, caplog, entry, expected):
    gpu, reader, key = h100(), formats.describe(torch.ones(8, 2048, dtype=torch.bfloat16))[0], ("gemv_linear", "case")
    tables.add(tables.SHIPPED, CHIP, {key: {"warps": 8, "min_blocks_per_sm": 3}})
    tables.add(table, CHIP, {key: entry})
    restart()
    tiles = tuned_gemv(gpu, *key, gemv_heuristic(gpu, 5120, 2048, reader), 2048, reader)
    assert (tiles.warps, tiles.min_blocks_per_sm) == expected
    assert not caplog.records


def test_the_table_outlives_the_cache(tmp_path, monkeypatch):
    for name in ("WARPSMITH_TUNING", "WARPSMITH_CACHE", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "--tune` measures your own" in doctors_word(h100()).text
    tables.add(tables.users_path(), tuning.chip(h100()), {KEY: {"rows": 1}})
    shutil.rmtree(tmp_path / ".cache")
    assert tuned().rows == 1
    assert doctors_word().text == f"{tmp_path}/.config/warpsmith/tuning.json has tile choices: 1 for {CHIP}"
