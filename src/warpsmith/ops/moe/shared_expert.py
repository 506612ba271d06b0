"""An expert that every token takes, as the warp schedule's launches see it: the host's side of `shared_expert.cuh`."""

from collections.abc import Sequence
from typing import NamedTuple

from warpsmith import formats, jit
from warpsmith.formats import Reader, Weight
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.moe import schedule
from warpsmith.ops.moe.experts import MoeLayer
from warpsmith.ops.route import Routing
from warpsmith.ops.tiles import MAX_STAGED

GATE = Routing(1, "sigmoid", renormalize=False)
MAX_WIDENING = 2  # of a run; more would take too many registers

_NO_MATRIX, _NO_BIAS = (None, None, 0, 0), bias_argument(None)
NO_SHARED = jit.Fields.of(*(_NO_MATRIX, _NO_BIAS) * 2), jit.Fields.of(_NO_MATRIX)


class SharedForm(NamedTuple):
    """What the kernels are compiled for."""

    slots: int
    readers: tuple[Reader, ...]


class Shared(NamedTuple):
    form: SharedForm
    arguments: tuple[jit.Fields, jit.Fields]  # of the two launches
    gate: tuple[Weight, ...]  # the row to stack under the router, if there is one


def join(gpu: jit.Gpu, routed: MoeLayer, shared: MoeLayer, tokens: int) -> Shared | None:
    """None unless the launches of the first mixture can compute the second, and gain by it."""
    (count, _, width), (experts, hidden, inner) = shared.experts.down.shape, routed.experts.down.shape
    if routed.routing is None or count > 1 or width % inner or shared.routing not in (None, GATE):
        return None
    shape = schedule.Shape(experts, routed.routing.top_k, hidden, inner)
    if not schedule.takes_shared(gpu, shape, tokens, width // inner):
        return None
    extras = *shared.experts[4:], shared.router_bias, shared.router_norm, routed.router_bias, routed.router_norm
    if any(extra is not None for extra in extras) or shared.experts.activation != routed.experts.activation:
        return None
    readers, (gate, up, down) = zip(*map(formats.describe, shared.experts[:3]), strict=True)
    if not _readable(readers, [formats.describe(weight)[0] for weight in routed.experts[:3]], hidden):
        return None

    by_slots = [
        ((codes, headers, inner * row_stride, row_stride), _NO_BIAS) for codes, headers, _, row_stride in (gate, up)
    ]
    arguments = jit.Fields.of(*by_slots), jit.Fields.of(down)
    return Shared(SharedForm(width // inner, readers), arguments, () if shared.router is None else (shared.router,))


def _readable(shared: Sequence[Reader], routed: Sequence[Reader], hidden: int) -> bool:
    """Gate and up stage the activations once for each length of run. Down widens its runs to the routed experts'."""
    layouts = {max(gate.run, up.run) for gate, up, _ in (shared, routed)}
    staged = len(layouts) == 1 or 2 * hidden <= MAX_STAGED
    return staged and shared[2].run <= routed[2].run <= MAX_WIDENING * shared[2].run
