"""How much arithmetic each PyTorch operator takes. Where there are several ways, the cheapest usual one counts."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from warpsmith.measure.calls import COPIES, Call, tensors_in
from warpsmith.measure.triangles import causal_share, visible_share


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


def cost_of(call: Call) -> Cost:
    """Raises `NotImplementedError` for an operator that has no rule."""
    if call.name in _MOVEMENTS:
        return Cost()
    if call.name in _PRODUCTS:
        return _PRODUCTS[call.name](call)
    if call.name.startswith("_scaled_dot_product") and "backward" not in call.name:
        return _attention(call)
    if call.name in _REDUCTIONS:
        elements, (vector, special) = call.operands[0].numel(), _REDUCTIONS[call.name]
    elif call.name in _ELEMENTWISE or call.elementwise:
        elements, (vector, special) = call.result.numel(), _ELEMENTWISE.get(call.name, (1, 0))
    else:
        raise NotImplementedError(call.name)
    return Cost(vector=vector * elements, special=special * elements + _reciprocals_and_powers(call))


def _reciprocals_and_powers(call: Call) -> int:
    if not call.results or not call.result.is_floating_point():
        return 0
    if call.name == "div" and isinstance(call["other"], torch.Tensor):
        return int(call["other"].numel())  # a row that shares a divisor shares its reciprocal
    if call.name == "pow" and (isinstance(call["exponent"], torch.Tensor) or call["exponent"] not in (1, 2, 3, 4)):
        return call.result.numel()
    return 0


def _product(left: str, right: str) -> Callable[[Call], Cost]:
    def cost(call: Call) -> Cost:
        a, b = call[left], call[right]
        columns = b.shape[-1] if b.ndim > 1 else 1
        return Cost(matrix=2 * a.numel() * columns, factors=(a, b))

    return cost


def _convolution(call: Call) -> Cost:
    x, weight = call["input"], call["weight"]
    output = call.arguments.get("grad_output", call.results[0])
    passes = sum(call.arguments.get("output_mask", [True])[:2])
    positions = (x if call["transposed"] else output).numel()
    return Cost(matrix=2 * passes * positions * weight[0].numel(), factors=(x, weight))


def _recurrence(call: Call) -> Cost:
    """Each step multiplies by every weight matrix."""
    x = call["input"]
    weights = tensors_in([call.arguments.get(name) for name in ("weight", "weight0", "weight1")])
    parameters = sum(weight.numel() for weight in weights if weight.ndim == 2)
    return Cost(matrix=2 * (x.numel() // x.shape[-1]) * parameters, factors=(x, weights[0]))


def _attention(call: Call) -> Cost:
    query, key, value = call["query"], call["key"], call["value"]
    share = causal_share(query.shape[-2], key.shape[-2]) if call.arguments.get("is_causal") else 1.0
    for bias in tensors_in([call.arguments.get("attn_mask"), call.arguments.get("attn_bias")]):
        share = min(share, visible_share(bias, "bias"))
    scores = share * query.shape[:-1].numel() * key.shape[-2]
    vector, special = _REDUCTIONS["_softmax"]
    return Cost(2 * scores * (query.shape[-1] + value.shape[-1]), vector * scores, special * scores, (query, key))


_PRODUCTS: dict[str, Callable[[Call], Cost]] = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), _product("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), _product("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), _product("batch1", "batch2")),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn"), _recurrence),
    "mv": _product("self", "vec"),
    "addmv": _product("mat", "vec"),
    "dot": _product("self", "tensor"),
}
