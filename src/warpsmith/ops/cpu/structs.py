"""The structs that the CPU kernels take, as their headers declare them. Every field is 8 bytes, so none is padded."""

from ctypes import Structure, c_double, c_int64, c_void_p

MAX_PARTS = 8  # of a `Linear`


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Threads(Structure):
    _fields_ = (("parallel", c_void_p), ("count", c_int64))


class Matrix(Structure):
    _fields_ = (
        *_each(c_void_p, "format codes headers"),
        *_each(c_int64, "expert_codes expert_headers row_codes row_headers rows width"),
    )


class Projection(Structure):
    _fields_ = (("weight", Matrix), ("bias", Matrix))


class Linear(Structure):
    _fields_ = (("parts", Projection * MAX_PARTS), *_each(c_int64, "count rows"))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("width", c_int64), ("epsilon", c_double))


class Routing(Structure):
    _fields_ = (
        *_each(c_int64, "top_k is_softmax renormalize groups top_groups group_leaders"),
        *_each(c_void_p, "selection_bias expert_scales"),
        ("scale", c_double),
    )


class Moe(Structure):
    _fields_ = (
        *_each(Projection, "gate up down"),
        *_each(c_int64, "experts activation"),
        *_each(c_double, "alpha limit"),
        ("router", Linear),
        ("router_norm", Norm),
        ("routing", Routing),
    )


class Attention(Structure):
    _fields_ = (
        *_each(c_int64, "heads kv_heads head_dim gated values_from_keys"),
        ("scale", c_double),
        ("rope", c_void_p),
        *_each(c_int64, "context rope_dim interleaved"),
        *_each(Norm, "query_norm key_norm"),
        *_each(c_double, "value_epsilon clip"),
        ("window", c_int64),
        ("sinks", c_void_p),
    )


class KvCache(Structure):
    _fields_ = _each(c_void_p, "format keys values")


class GatedDelta(Structure):
    _fields_ = (
        *_each(c_int64, "key_heads value_heads head_dim_k head_dim_v taps tiled sigmoid_gate"),
        *_each(c_void_p, "convolution decay_rate decay_bias"),
        ("norm", Norm),
        ("l2_epsilon", c_double),
    )


class DeltaState(Structure):
    _fields_ = _each(c_void_p, "format conv_state ssm_state log lengths")


class Batch(Structure):
    _fields_ = (
        *_each(c_int64, "tokens decode_rows width first_key"),
        *_each(c_void_p, "positions cu_seqlens_q page_table window_page_table"),
        *_each(c_int64, "prefills pages page_table_stride window_page_table_stride"),
        *_each(c_void_p, "state_slots snapshots"),
    )


class Layer(Structure):
    _fields_ = (
        ("attention_norm", Norm),
        ("qkv", Linear),
        ("attention", Attention),
        ("output", Linear),
        ("attention_scale", c_double),
        ("ffn_norm", Norm),
        *_each(c_void_p, "routed shared"),
        ("ffn_scale", c_double),
    )
