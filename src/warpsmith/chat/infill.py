"""Fill in the middle: the tokens with which a code model is asked for the text between two others."""

from collections.abc import Iterable

from warpsmith.checkpoint import Tokenizer
from warpsmith.errors import ArgumentError

# Before the prefix, before the suffix and before the middle: Qwen's, Granite's, GLM's and DeepSeek's.
_FORMS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
)
_SEPARATORS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>", "<reponame>", "<|endoftext|>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._form = next((form for form in _FORMS if len(tokenizer.single_tokens(form)) == len(form)), ())
        self._ends = tokenizer.single_tokens((*self._form, *_SEPARATORS)).keys() if self._form else set()

    def prompt(self, prefix: str, suffix: str) -> str:
        if not self._form:
            raise ArgumentError("suffix needs a model with fill-in-the-middle tokens, and this one has none", "suffix")
        return "".join(marker + text for marker, text in zip(self._form, (prefix, suffix, ""), strict=True))

    def end_tokens(self, stops: Iterable[str]) -> set[int]:
        """The tokens that begin another file, and those `stops` that are special tokens, which no text shows."""
        named = self._tokenizer.single_tokens(stops)
        return {*self._ends, *(token for token in named if not self._tokenizer.token_bytes(token, False))}
