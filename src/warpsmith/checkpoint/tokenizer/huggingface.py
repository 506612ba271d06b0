"""A Tokenizer from the files of a Hugging Face folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers

from warpsmith.checkpoint.settings import Settings, read_text
from warpsmith.checkpoint.tokenizer.base import Encoder, TemplateSource, Tokenizer
from warpsmith.checkpoint.tokenizer.controls import ControlledEncoder
from warpsmith.checkpoint.tokenizer.token_bytes import byte_fallback, byte_level
from warpsmith.errors import FileError

_VOCABULARY = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_OLD_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (_VOCABULARY, _CONFIG, _OLD_SPECIAL_TOKENS, _TEMPLATE, _NAMED_TEMPLATES)

_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Past this many characters a text goes as a batch of one, which lets other threads run while it is encoded.
_LONG_TEXT = 2000
_BYTE_LEVEL_SPACE = "\u0120"


@dataclass(frozen=True)
class JsonVocabulary:
    backend: tokenizers.Tokenizer

    def encode(self, text: str, special: bool) -> list[int]:
        if len(text) > _LONG_TEXT:
            return list(self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)
        return list(self.backend.encode(text, add_special_tokens=special).ids)

    def chat_encoder(self, is_written: Callable[[str], bool]) -> Encoder:
        return ControlledEncoder(self.backend, is_written).encode

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=True))

    def token_bytes(self, token: int, special: bool) -> bytes:
        # Decoders treat the start of a text differently, so this reads the second of two.
        once, twice = (str(self.backend.decode([token] * count, skip_special_tokens=not special)) for count in (1, 2))
        if "\N{REPLACEMENT CHARACTER}" not in once:
            return twice[len(once) :].encode()
        written = str(self.backend.id_to_token(token))
        if self.backend.decoder and self.backend.decoder.decode([_BYTE_LEVEL_SPACE * 2]) == "  ":
            return byte_level(written)
        return byte_fallback(written) or once.encode()


def read_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / _VOCABULARY
    if not path.exists():
        return None
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise FileError(f"{path} is not a valid tokenizer: {error}") from error
    # Left over from training in some files; they would silently cut or pad a prompt.
    backend.no_truncation()
    backend.no_padding()

    config = Settings.read(folder / _CONFIG, optional=True)
    _add_tokens(backend, config.section("added_tokens_decoder"))
    special = _special_tokens(config)
    if "added_tokens_decoder" not in config:
        special |= _special_tokens(Settings.read(folder / _OLD_SPECIAL_TOKENS, optional=True))
    end = backend.token_to_id(special["eos_token"]) if special.get("eos_token") else None
    templates = _template_files(folder) or _inline_templates(config)
    return Tokenizer(JsonVocabulary(backend), special, templates, frozenset(() if end is None else (end,)))


def _add_tokens(backend: tokenizers.Tokenizer, added: Settings) -> None:
    """Adds the tokens that only the config lists, as those of fine-tunes often are."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for key in sorted(added.values, key=lambda key: (len(key), key)):  # numeric order
        token = added.section(key)
        if (content := token.text("content")) not in known:
            flags = {flag: token.flag(flag) for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])


def _special_tokens(config: Settings) -> dict[str, str]:
    return {
        key: config.section(key).text("content") if isinstance(config.get(key), dict) else config.text(key)
        for key in _SPECIAL
        if key in config
    }


def _template_files(folder: Path) -> dict[str, TemplateSource]:
    paths = {"default": folder / _TEMPLATE} | {path.stem: path for path in sorted(folder.glob(_NAMED_TEMPLATES))}
    return {name: TemplateSource(read_text(path), str(path)) for name, path in paths.items() if path.exists()}


def _inline_templates(config: Settings) -> dict[str, TemplateSource]:
    value, origin = config.get("chat_template"), str(config.path)
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": TemplateSource(value, origin)}
    if isinstance(value, dict):
        return {name: TemplateSource(config.section("chat_template").text(name), origin) for name in value}
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise config.error("chat_template", "a string, or a list of objects with a name and a template")
    entries = [replace(config, values=entry, prefix=f"chat_template[{i}].") for i, entry in enumerate(value)]
    return {entry.text("name"): TemplateSource(entry.text("template"), origin) for entry in entries}
