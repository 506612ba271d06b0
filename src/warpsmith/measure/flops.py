"""A count of each unit's operations, as a good kernel would do them and not as the reference spells them.

Each operator has a rule for its cost; where there are several ways, the cheapest usual one counts. A reference may
widen BF16 to FP32 before a matmul, or compute a whole square of scores before masking half, where a kernel would do
neither. So each intermediate carries the type that its values came from, and the region (such as that square) of which
it is an elementwise function. A triangular mask shrinks the region and all the work charged to it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch

from warpsmith.measure.calls import COPIES, OpCall, tensors_in
from warpsmith.measure.units import Unit, matrix_unit

Kind = Literal["keeps", "hides", "bias"]

_SMALLEST_SIDE = 8  # a smaller triangle of zeros could be chance
_HIDING_BIAS = -1e4  # the mildest of the usual stand-ins for minus infinity

_VISIBLE: dict[Kind, Callable[[torch.Tensor], torch.Tensor]] = {
    "keeps": lambda mask: mask != 0,
    "hides": lambda mask: mask == 0,
    "bias": lambda mask: mask > _HIDING_BIAS if mask.is_floating_point() else torch.ones_like(mask, dtype=torch.bool),
}


def causal_share(queries: int, keys: int) -> float:
    """The share of the scores on and below the diagonal: a half, and a little more."""
    side = min(queries, keys)
    return (side * (side + 1) / 2 + (queries - side) * keys) / max(queries * keys, 1)


def visible_share(mask: torch.Tensor, kind: Kind) -> float:
    """The share that `mask` leaves visible, if it is triangular or a sliding window. Otherwise 1."""
    if mask.ndim < 2 or min(mask.shape[-2:]) < _SMALLEST_SIDE or not mask.numel():
        return 1.0
    is_visible = _VISIBLE[kind]
    if is_visible(mask[..., 0, -1]).any() and is_visible(mask[..., -1, 0]).any():  # spares most tensors a full pass
        return 1.0
    visible, (rows, columns) = is_visible(mask), mask.shape[-2:]
    if visible.triu(1 + max(columns - rows, 0)).any() and visible.tril(-1 - max(rows - columns, 0)).any():
        return 1.0
    return int(visible.count_nonzero()) / visible.numel() or 1.0  # all zeros is an accumulator, not a mask


def share_kept(call: OpCall, operand: torch.Tensor) -> float:
    """The share of `operand` that survives this call, if it applies a triangular mask. Otherwise 1."""
    if call.name in ("tril", "triu"):
        kept = torch.ones(operand.shape[-2:], dtype=torch.bool, device=operand.device)
        kept = getattr(kept, call.name)(call.arguments.get("diagonal", 0))
        return int(kept.count_nonzero()) / max(kept.numel(), 1)
    if call.name == "masked_fill" and operand is call["self"]:
        return visible_share(call["mask"], "hides")
    if call.name == "where" and operand is not call["condition"]:
        return visible_share(call["condition"], "keeps" if operand is call["self"] else "hides")
    if call.name in ("add", "mul"):
        masks = (mask for mask in call.operands if mask is not operand)
        return min((visible_share(mask, "bias" if call.name == "add" else "keeps") for mask in masks), default=1.0)
    return 1.0


class Cost(NamedTuple):
    matrix: float = 0
    vector: float = 0
    special: float = 0
    factors: tuple[torch.Tensor, ...] = ()  # the matrices that are multiplied


def _each(names: str, vector: int, special: int) -> dict[str, tuple[int, int]]:
    return dict.fromkeys(names.split(), (vector, special))


# Vector and special-function operations for each element. Any other elementwise operator takes one vector operation.
# A sigmoid is one special function, by way of the hardware's tanh.
_ELEMENTWISE = {
    **_each("exp2 log2 sqrt rsqrt reciprocal sin cos tanh", 0, 1),
    **_each("exp expm1 log log10 log1p erf erfc erfinv tan sinh cosh asin acos atan atan2 lgamma", 1, 1),
    **_each("sigmoid softplus elu celu log_sigmoid_forward logaddexp", 2, 1),
    **_each("silu mish glu", 3, 1),
    **_each("gelu silu_backward gelu_backward", 6, 1),
    **_each("bernoulli native_dropout", 1, 0),
    **_each("addcmul addcdiv lerp leaky_relu _prelu_kernel hardtanh hardsigmoid hardswish", 2, 0),
}

# The same for each element of the first operand, where the result depends on many.
_REDUCTIONS = {
    **_each("sum nansum mean prod max min amax amin aminmax argmax argmin any all cumsum cumprod cummax cummin", 1, 0),
    **_each("topk sort kthvalue median bincount count_nonzero nonzero trace _unique2 unique_consecutive", 1, 0),
    **_each("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d", 1, 0),
    **_each("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d", 1, 0),
    **_each("linalg_vector_norm norm", 2, 0),
    **_each("var std var_mean std_mean mse_loss smooth_l1_loss huber_loss _softmax_backward_data", 3, 0),
    **_each("_softmax _safe_softmax _log_softmax logsumexp logcumsumexp", 4, 1),
    **_each("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm", 2, 0),
    **_each("_fused_rms_norm", 4, 0),
    **_each("native_layer_norm native_group_norm", 7, 0),
}
SOFTMAXES = frozenset({"_softmax", "_safe_softmax"})

_MOVEMENTS = COPIES | frozenset(
    "copy cat stack repeat repeat_interleave roll flip tril triu diag_embed fill zero constant_pad_nd index "  # noqa: SIM905
    "index_select index_put index_copy index_fill index_add embedding gather take scatter scatter_add masked_select "
    "masked_scatter slice_scatter select_scatter im2col pixel_shuffle pixel_unshuffle nll_loss_forward "
    "_local_scalar_dense _embedding_bag _embedding_bag_forward_only _assert_async".split()
)


def cost_of(call: OpCall) -> Cost:
    """The operations of one call. Raises `NotImplementedError` for an operator that has no rule."""
    if call.name in _MOVEMENTS:
        return Cost()
    if call.name in _MATMULS:
        return _MATMULS[call.name](call)
    if call.name.startswith("_scaled_dot_product") and "backward" not in call.name:
        return _attention(call)
    if call.name in _REDUCTIONS:
        elements, (vector, special) = call.operands[0].numel(), _REDUCTIONS[call.name]
    elif call.name in _ELEMENTWISE or call.elementwise:
        elements, (vector, special) = call.result.numel(), _ELEMENTWISE.get(call.name, (1, 0))
    else:
        raise NotImplementedError(call.name)
    return Cost(vector=vector * elements, special=special * elements + _reciprocals_and_powers(call))


def _reciprocals_and_powers(call: OpCall) -> int:
    if not call.results or not call.result.is_floating_point():
        return 0
    if call.name == "div" and isinstance(call["other"], torch.Tensor):
        return int(call["other"].numel())  # a row that shares a divisor shares its reciprocal
    if call.name == "pow" and (isinstance(call["exponent"], torch.Tensor) or call["exponent"] not in (1, 2, 3, 4)):
        return call.result.numel()
    return 0


def _matmul(left: str, right: str) -> Callable[[OpCall], Cost]:
    def cost(call: OpCall) -> Cost:
        a, b = call[left], call[right]
        columns = b.shape[-1] if b.ndim > 1 else 1
        return Cost(matrix=2 * a.numel() * columns, factors=(a, b))

    return cost


def _convolution(call: OpCall) -> Cost:
    x, weight = call["input"], call["weight"]
    output = call.arguments.get("grad_output", call.results[0])
    passes = sum(call.arguments.get("output_mask", [True])[:2])
    positions = (x if call["transposed"] else output).numel()
    return Cost(matrix=2 * passes * positions * weight[0].numel(), factors=(x, weight))


def _recurrence(call: OpCall) -> Cost:
    """The cost of a recurrent layer, each step of which multiplies by every weight matrix."""
    x = call["input"]
    weights = tensors_in([call.arguments.get(name) for name in ("weight", "weight0", "weight1")])
    parameters = sum(weight.numel() for weight in weights if weight.ndim == 2)
    return Cost(matrix=2 * (x.numel() // x.shape[-1]) * parameters, factors=(x, weights[0]))


def _attention(call: OpCall) -> Cost:
    query, key, value = call["query"], call["key"], call["value"]
    share = causal_share(query.shape[-2], key.shape[-2]) if call.arguments.get("is_causal") else 1.0
    for bias in tensors_in([call.arguments.get("attn_mask"), call.arguments.get("attn_bias")]):
        share = min(share, visible_share(bias, "bias"))
    scores = share * query.shape[:-1].numel() * key.shape[-2]
    vector, special = _REDUCTIONS["_softmax"]
    return Cost(2 * scores * (query.shape[-1] + value.shape[-1]), vector * scores, special * scores, (query, key))


_MATMULS: dict[str, Callable[[OpCall], Cost]] = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), _matmul("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), _matmul("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), _matmul("batch1", "batch2")),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn"), _recurrence),
    "mv": _matmul("self", "vec"),
    "addmv": _matmul("mat", "vec"),
    "dot": _matmul("self", "tensor"),
}


@dataclass(eq=False)
class _Region:
    share: float = 1.0
    operations: defaultdict[Unit, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class _Origin:
    dtype: torch.dtype
    region: _Region | None = None


class FlopCounter:
    def __init__(self) -> None:
        self._origins: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._unmasked = _Region()
        self._regions = [self._unmasked]

    def note(self, call: OpCall) -> None:
        cost = cost_of(call)
        origin = self._multiply(call, cost) if cost.factors else self._inherit(call)
        operations = (origin.region or self._unmasked).operations
        operations[Unit.VECTOR] += cost.vector
        operations[Unit.SPECIAL] += cost.special
        if call.results:
            self._origins[call.result.untyped_storage()] = origin

    def total(self) -> dict[Unit, int]:
        sums = {unit: sum(region.share * region.operations.get(unit, 0) for region in self._regions) for unit in Unit}
        return {unit: round(amount) for unit, amount in sums.items() if amount}

    def _multiply(self, call: OpCall, cost: Cost) -> _Origin:
        origins = [self._origin(factor) for factor in cost.factors]
        # Integers beside floats are quantised weights, which a kernel converts to the floats' type.
        dtype = max((origin.dtype for origin in origins), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
        dense = min((origin.region.share for origin in origins if origin.region), default=1.0)
        region = self._new_region()
        region.operations[matrix_unit(dtype)] += dense * cost.matrix
        if call.name == "baddbmm" and call.arguments.get("beta", 1):
            region.share = visible_share(call["self"], "bias")
        return _Origin(dtype if dtype.itemsize > 1 else torch.bfloat16, region)

    def _inherit(self, call: OpCall) -> _Origin:
        """The origin of a result, whose type is the narrowest among the largest operands.

        A scale or a mask therefore does not widen what it is applied to.
        """
        numbers = [operand for operand in call.operands if operand.dtype != torch.bool] or call.operands
        if not call.elementwise:
            numbers = numbers[:1]  # the rest are indices or parameters
        size = max(operand.numel() for operand in numbers)
        largest = [operand for operand in numbers if operand.numel() == size]
        dtype = min((self._origin(operand).dtype for operand in largest), key=_width)
        if call.name in ("tril", "triu"):
            carrier, region = largest[0], self._origin(largest[0]).region or self._new_region()
        elif call.elementwise or call.name in SOFTMAXES:
            regions = ((operand, self._origin(operand).region) for operand in largest)
            found = next(((operand, region) for operand, region in regions if region), None)
            if found is None:
                return _Origin(dtype)
            carrier, region = found
        else:
            return _Origin(dtype)
        region.share = min(region.share, share_kept(call, carrier))
        return _Origin(dtype, region if carrier.numel() == call.result.numel() else None)

    def _origin(self, tensor: torch.Tensor) -> _Origin:
        origin = self._origins.get(tensor.untyped_storage())
        if origin is None:
            return _Origin(tensor.dtype)
        narrower = origin.dtype.itemsize < tensor.itemsize
        return origin if narrower else _Origin(tensor.dtype, origin.region)

    def _new_region(self) -> _Region:
        self._regions.append(_Region())
        return self._regions[-1]


def _width(dtype: torch.dtype) -> tuple[int, bool]:
    return dtype.itemsize, not dtype.is_floating_point
