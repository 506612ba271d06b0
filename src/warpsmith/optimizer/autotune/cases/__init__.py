"""What a plan's `tune` may list. The fields are a promise, like those of settings.py."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator

from warpsmith.formats import encodable
from warpsmith.optimizer.autotune.cases.attention import Attention, DecodeAttention, KvCache, LatentAttention
from warpsmith.optimizer.autotune.cases.base import Tokens, TuningCase, as_advice
from warpsmith.optimizer.autotune.cases.linear import Linear
from warpsmith.optimizer.autotune.cases.moe import Moe
from warpsmith.optimizer.fields import Fields, Words

__all__ = [
    "SUBJECT_KINDS",
    "Attention",
    "DecodeAttention",
    "LatentAttention",
    "Linear",
    "Model",
    "Moe",
    "Subject",
    "TuningCase",
]


class Model(Fields):
    """A model, which stands for all the cases that decoding it needs."""

    kind: Literal["model"] = "model"
    model: Words
    quantize: Annotated[str, AfterValidator(as_advice(encodable))] | None = None
    kv_cache: KvCache = "auto"
    tokens: Tokens = (1, 2, 8, 32, 64)  # one or more in each of the MoE layer's buckets, at usual shapes


Subject = Model | Linear | Moe | Attention | DecodeAttention | LatentAttention
SUBJECT_KINDS = "one of " + ", ".join(kind.model_fields["kind"].default for kind in get_args(Subject))
