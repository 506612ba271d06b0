"""How each byte-level BPE vocabulary cuts a text into words, by the name in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Words(NamedTuple):
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before has left
    whole: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    starts: bool = False  # texts begin with the start token, unless the file says otherwise


_DIGIT = r"\p{N}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"


def _gpt4(digits: int) -> str:
    """The cases are spelled out, since `(?i)` would also take the long s."""
    contraction = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
    return rf"{contraction}|{_LEAD}\p{{L}}+|{_DIGIT}{{1,{digits}}}|{_SYMBOLS}[\r\n]*|{_SPACES}"


# Mistral's splits at changes of case. llama.cpp sees case only in ASCII, so any other letter counts as both.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

_RULES = {
    ("default",): Words((r"[\p{P}$+<=>^~|]+", _GPT2, rf"{_DIGIT}+", "[0-9]{3}")),
    ("gpt-2", "mpt", "olmo"): Words((_GPT2,)),
    ("refact", "smollm", "starcoder"): Words((_DIGIT, _GPT2)),
    ("qwen2", "deepseek-r1-qwen"): Words((_gpt4(1),)),
    ("dbrx", "smaug-bpe"): Words((_gpt4(3),)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Words((_gpt4(3),), whole=True, starts=True),
    ("tekken",): Words((_TEKKEN,), whole=True, starts=True),
}
WORDS = {name: words for names, words in _RULES.items() for name in names}
