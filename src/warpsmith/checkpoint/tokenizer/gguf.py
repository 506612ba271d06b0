"""A Tokenizer from GGUF metadata, which gives the ids that llama.cpp gives."""

import logging
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.tokenizer.base import Encoder, TemplateSource, Tokenizer
from warpsmith.checkpoint.tokenizer.markup import is_markup
from warpsmith.checkpoint.tokenizer.merging import ByteLevelBpe, GemmaBpe, SentencePiece
from warpsmith.checkpoint.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from warpsmith.checkpoint.tokenizer.token_bytes import utf8

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_MODELS = {"gpt2": "bytes", "llama": "pieces", "gemma4": "gemma", "none": None, "no_vocab": None}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file holds one end token where the checkpoint had a list, so llama.cpp also knows these by their text.
_END_TEXTS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>")
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_GEMMA_ENDS = ("<eos>", "<turn|>", "<|tool_response>")
_HARMONY_ENDS = ("<|return|>", "<|call|>")  # beside these, <|end|> only closes one of an answer's messages

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufVocabulary:
    tokens: Sequence[str]
    kinds: Sequence[int]
    model: ByteLevelBpe | GemmaBpe | SentencePiece
    literals: Sequence[int]  # the tokens that are found in a text before anything is merged, longest first
    around: tuple[list[int], list[int]]

    def encode(self, text: str, special: bool) -> list[int]:
        ids = self._encode(text, frozenset())
        return [*self.around[0], *ids, *self.around[1]] if special else ids

    def chat_encoder(self, is_written: Callable[[str], bool]) -> Encoder:
        controls = {
            token for token in self.literals if self.kinds[token] != USER_DEFINED or is_written(self.tokens[token])
        }
        return partial(self._encode, controls=controls)

    def decode(self, ids: Sequence[int]) -> str:
        spelled = b"".join(self.token_bytes(token, False) for token in ids)
        return spelled.decode("utf-8", "replace").removeprefix(self.model.prefix)

    def token_bytes(self, token: int, special: bool) -> bytes:
        kind = self.kinds[token] if 0 <= token < len(self.tokens) else UNUSED
        if kind == USER_DEFINED or (special and kind in (UNKNOWN, CONTROL)):
            return utf8(self.tokens[token])
        return self.model.token_bytes(self.tokens[token]) if kind in (NORMAL, BYTE) else b""

    def _encode(self, text: str, controls: Set[int]) -> list[int]:
        fragments: list[slice | int] = [slice(0, len(text))] if text else []
        for token in self.literals:
            if (literal := self.tokens[token]) in text:
                cut = partial(_cut, text, literal, token, token in controls)
                fragments = [part for each in fragments for part in ([each] if isinstance(each, int) else cut(each))]
        return [
            token
            for part in fragments
            for token in ([part] if isinstance(part, int) else self._merged(text[part], controls))
        ]

    def _merged(self, text: str, controls: Set[int]) -> list[int]:
        """The ids of plain text. A control token that merges lead to is spelled out instead."""
        ids = self.model.encode(text)
        if controls.isdisjoint(ids):
            return ids
        return [
            each
            for token in ids
            for each in (self.model.characters(self.tokens[token]) if token in controls else [token])
        ]


def read_tokenizer(metadata: Settings) -> Tokenizer | None:
    values = {key.removeprefix(_PREFIX): value for key, value in metadata.values.items() if key.startswith(_PREFIX)}
    settings = Settings(metadata.path, values, _PREFIX)
    if (family := settings.choice("model", _MODELS, "none")) is None:
        return None
    if settings.get("pre") == "gemma4":  # Ollama's files call it SentencePiece
        family = "gemma"
    tokens: list[str] = _list(settings, "tokens", str)
    kinds: list[int] = _list(settings, "token_type", int, [NORMAL] * len(tokens))
    ids = {token: index for index, token in enumerate(tokens)}

    model: ByteLevelBpe | GemmaBpe | SentencePiece
    marks: dict[str, int]
    if family == "bytes":
        pre = settings.choice("pre", PRE_TOKENIZERS, "default")
        if "pre" not in settings:
            _log.warning("%s is too old to say how to cut text into words, so answers may suffer.", metadata.path)
        model, add_bos, marks = ByteLevelBpe(ids, _list(settings, "merges", str), pre), pre.add_bos, {}
    elif family == "gemma":
        model, add_bos, marks = GemmaBpe(ids, _list(settings, "merges", str)), True, {}
        settings = replace(settings, values={**values, "add_bos_token": True})  # early files wrongly say not
    else:
        scores = _list(settings, "scores", float, [0.0] * len(tokens))
        ranks = {token: -scores[index] for token, index in ids.items()}
        model = SentencePiece(ids, ranks, space_first=settings.flag("add_space_prefix", True))
        add_bos, marks = True, {name: token for token, name in enumerate(("unknown", "bos", "eos")[: len(tokens)])}
    for name in (*_TEMPLATE_NAMES, "eot", "eom"):
        if 0 <= (token := settings.integer(f"{name}_token_id", -1, least=-1, most=2**32)) < len(tokens):
            marks[name] = token

    def added(name: str, default: bool) -> list[int]:
        if not settings.flag(f"add_{name}_token", default):
            return []
        if name not in marks:
            raise settings.error(f"{name}_token_id", "the id of a token, since every text is to have it")
        return [marks[name]]

    named_ends = {ids[text] for text in (*_END_TEXTS, _DEEPSEEK_END, *_GEMMA_ENDS, *_HARMONY_ENDS) if text in ids}
    kinds = [CONTROL if token in named_ends else kind for token, kind in enumerate(kinds)]
    literals = [token for token, kind in enumerate(kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED) and tokens[token]]
    literals.sort(key=lambda token: -len(utf8(tokens[token])))
    ends = named_ends | {marks[name] for name in ("eos", "eot", "eom") if name in marks}
    ends |= {token for token in settings.integers("eos_token_ids") if 0 <= token < len(tokens)}  # Ollama's list
    if all(text in ids for text in _HARMONY_ENDS):
        ends -= {ids.get("<|end|>")}
    start, end = added("bos", add_bos), added("eos", False)
    return Tokenizer(
        GgufVocabulary(tokens, kinds, model, literals, (start, end)),
        {variable: tokens[marks[name]] for name, variable in _TEMPLATE_NAMES.items() if name in marks},
        _templates(metadata),
        frozenset(ends),
        chat_start=tuple(start),
    )


def _cut(text: str, literal: str, token: int, is_control: bool, fragment: slice) -> Iterator[slice | int]:
    start = at = fragment.start
    while (at := text.find(literal, at, fragment.stop)) >= 0:
        if is_control and not is_markup(text, literal, at):
            at += 1
            continue
        if start < at:
            yield slice(start, at)
        yield token
        start = at = at + len(literal)
    if start < fragment.stop:
        yield slice(start, fragment.stop)


def _list(settings: Settings, key: str, item: type, default: list[Any] | None = None) -> list[Any]:
    """The list under `key`. With a default, it should be as long as that."""
    values = settings.get(key, default)
    if not isinstance(values, list) or (values and not isinstance(values[0], item)):  # an array has one type
        raise settings.error(key, f"a list of {item.__name__}")
    if default is not None and len(values) != len(default):
        raise settings.error(key, f"a list of {len(default)}, one for each token")
    return values


def _templates(metadata: Settings) -> dict[str, TemplateSource]:
    keys = {key.removeprefix(f"{_TEMPLATE}."): key for key in metadata.values if key.startswith(f"{_TEMPLATE}.")}
    if metadata.get(_TEMPLATE):
        keys = {"default": _TEMPLATE} | keys
    return {name: TemplateSource(metadata.text(key), str(metadata.path)) for name, key in keys.items()}
