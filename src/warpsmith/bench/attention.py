"""`warpsmith bench attention`: what each of the device's units needs for a call, beside what we and our peers take."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warpsmith import jit, measure, progress
from warpsmith.bench.attention_shapes import Shape
from warpsmith.bench.report import OURS, Machine, Race, Row, Score, checked_error, peak_bytes, relative_error
from warpsmith.engine.memory_plan import free_bytes
from warpsmith.errors import CapacityError
from warpsmith.measure.units import Unit, matrix_unit
from warpsmith.ops.attention import prefill, reference
from warpsmith.ops.attention.api import attention, mla_decode
from warpsmith.ops.attention.params import FP8, AttentionParams
from warpsmith.ops.attention.select import PrefillConfig, select

PRODUCTS, EXPONENTIALS, MEMORY = "products", "exponentials", "memory"
DTYPES = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP8": FP8}
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
PAGE_SIZE = 64  # of a latent cache

_ROUNDS = {"cuda": 12, "cpu": 4}
_CHECKED_QUERIES = 128  # the last of the first group of heads

Run = Callable[[], Tensor]  # gives [batch, heads, queries, value width]


@torch.no_grad()
def run(shape: Shape, device: torch.device, with_peers: bool = True) -> Race:
    if (size := 6 * shape.moved) > (free := free_bytes(device)):
        raise CapacityError(f"the benchmark needs {size / 1e9:.1f} GB for this shape, and {free / 1e9:.1f} GB is free")
    with progress.task(f"Timing {shape}"):
        race = Race(
            str(shape), "tokens", "microseconds", Machine.of(device), operations=shape.operations, moved=shape.moved
        )
        race.needs = needs = _needs(shape, race.machine, device)
        cold = needs[MEMORY] > needs[PRODUCTS] / 10  # otherwise it matters little where the inputs are
        generator = torch.Generator(device).manual_seed(0)
        calls = [
            _random_call(shape, generator) for _ in range(measure.sets_to_stay_cold(shape.moved, device) if cold else 1)
        ]
        sets = [_contenders(shape, call, with_peers) for call in calls]
        findings = _try_each(race, calls[0], sets[0])
        laps = {name: [runs[name] for runs in sets] * (1 if cold else 2) for name in findings}
        timings = measure.compare(laps, device, rounds=_ROUNDS[device.type])

    scores = {name: Score(timing.median * 1e6, timing.spread, *findings[name]) for name, timing in timings.items()}
    race.rows.append(Row(shape.context, None, max(needs.values()), scores))
    race.notes[:0] = _verdict(needs, scores[OURS].value)
    return race


def _needs(shape: Shape, machine: Machine, device: torch.device) -> dict[str, float]:
    """Microseconds of each unit at its best measured rate. One query's products are in 16 bits, whatever is stored."""
    unit = matrix_unit(DTYPES[shape.dtype]) if shape.sizes[0][2] > 1 else Unit.MATRIX_BF16
    return {
        PRODUCTS: 1e6 * shape.operations / measure.ceiling(unit, device),
        EXPONENTIALS: 1e6 * shape.exponentials / measure.ceiling(Unit.SPECIAL, device),
        MEMORY: 1e6 * shape.moved / machine.bytes_a_second,
    }


def _verdict(needs: dict[str, float], ours: float) -> list[str]:
    products, exponentials, memory = needs[PRODUCTS], needs[EXPONENTIALS], needs[MEMORY]
    floor, binding = max(needs.values()), max(needs, key=lambda name: needs[name])
    overlapped = floor / max(products, exponentials / 2, memory)
    in_turn = max(products + exponentials, memory) / max(products + exponentials / 2, memory)
    return [
        f"It is bound by the {binding}, and Warpsmith reaches {floor / ours:.0%} of that limit.",
        f"Twice the special-function rate would give {overlapped:.2f}× where exponentials overlap the products, "
        f"and {in_turn:.2f}× where they take turns.",
    ]


def _random_call(shape: Shape, generator: torch.Generator) -> AttentionParams:
    def random(size: tuple[int, ...]) -> Tensor:
        return torch.randn(size, generator=generator, device=generator.device).to(DTYPES[shape.dtype])

    q, k = map(random, shape.sizes[:2])
    v = k[..., : shape.value_width] if shape.latent else random(shape.sizes[2])
    return AttentionParams(q, k, v, shape.width**-0.5, shape.causal)


def _contenders(shape: Shape, call: AttentionParams, with_peers: bool) -> dict[str, Run]:
    if shape.latent:
        return {OURS: _latent(call)}
    runs: dict[str, Run] = {OURS: functools.partial(attention, *call[:3], causal=call.causal)}
    gpu, suffix = jit.gpu_for(call.q.device), ""
    if gpu is not None and gpu.has_tensor_cores and call.q.shape[2] > 1:
        chosen = select(gpu, call.for_kernels().shape, None)
        assert isinstance(chosen, PrefillConfig)
        for name, config in techniques(chosen).items():
            runs[f"{OURS}, {name}"] = functools.partial(_with_config, gpu, call, config)
    if call.q.dtype == FP8:  # the others get the same values
        call, suffix = call._replace(q=call.q.bfloat16(), k=call.k.bfloat16(), v=call.v.bfloat16()), ", BF16"
        runs[OURS + suffix] = functools.partial(attention, *call[:3], causal=call.causal)
    for name, backend in PEERS.items():
        if with_peers and (call.q.is_cuda or backend != SDPBackend.CUDNN_ATTENTION):
            runs[name + suffix] = functools.partial(_pytorch, backend, call)
    return runs


def techniques(config: PrefillConfig) -> dict[str, PrefillConfig]:
    """The prefill kernel with each of its switches set another way, one at a time."""
    changes: dict[str, dict[str, Any]] = {
        "no overlap": {"overlap": False},
        "no polynomial": {"polynomial": 0},
        "2/16 polynomial": {"polynomial": 2},
        "4/16 polynomial": {"polynomial": 4},
        "every rescale": {"rescale_threshold": 0},
        "rescales skipped": {"rescale_threshold": 8},
    }
    return {name: other for name, change in changes.items() if (other := config._replace(**change)) != config}


def _with_config(gpu: jit.Gpu, call: AttentionParams, config: PrefillConfig) -> Tensor:
    output, _ = call.new_results()
    prefill.launch(gpu, config, call, output, None)
    return output


def _latent(call: AttentionParams) -> Run:
    """On shuffled pages."""
    batch, _, keys, width = call.k.shape
    pages = -(-keys // PAGE_SIZE)
    table = (
        torch.randperm(batch * pages, generator=torch.Generator().manual_seed(0)).view(batch, pages).to(call.k.device)
    )
    cache = call.k.new_empty(batch * pages, PAGE_SIZE, width)
    slots = torch.arange(keys, device=table.device)
    cache[table[:, slots // PAGE_SIZE], slots % PAGE_SIZE] = call.k[:, 0]
    lengths = table.new_full([batch], keys, dtype=torch.int32)
    inputs = call.q[:, :, 0].to(call.shape.output_dtype), cache, table.int(), lengths
    return lambda: mla_decode(*inputs, scale=call.scale)[:, :, None]


def _pytorch(backend: SDPBackend, call: AttentionParams) -> Tensor:
    q, k, v = call[:3]
    options: dict[str, Any] = {"is_causal": call.causal and q.shape[2] > 1, "enable_gqa": call.shape.group > 1}
    if call.causal and 1 < q.shape[2] < k.shape[2]:
        from torch.nn.attention.bias import causal_lower_right  # it imports the whole of Dynamo

        options |= {"is_causal": False, "attn_mask": causal_lower_right(q.shape[2], k.shape[2])}
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, **options)


def _try_each(race: Race, call: AttentionParams, runs: dict[str, Run]) -> dict[str, tuple[float, int | None]]:
    """The error and the scratch memory of those that work. Ours must."""
    rows = 0, slice(call.shape.group), slice(-_CHECKED_QUERIES, None)
    exact, _ = reference.one_sequence(
        call.q[rows].double(), call.k[0, :1].double(), call.v[0, :1].double(), call.scale, call.causal, None
    )
    findings = {}
    for name, run in runs.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch lists why each other back end was not used
                output = run()
            error = checked_error(relative_error(output[rows], exact.float()), name)
            findings[name] = error, max(peak_bytes(run, output.device) - output.nbytes, 0) if output.is_cuda else None
        except Exception as failure:
            if name.startswith(OURS):
                raise
            race.leave_out(name, failure)
    return findings
