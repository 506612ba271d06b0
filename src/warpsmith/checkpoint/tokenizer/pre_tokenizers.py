"""How each byte-level BPE vocabulary cuts a text into words, by the name in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before has left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # texts begin with the start token, unless the file says otherwise


_DIGIT = r"\p{N}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"  # `(?i)` would also take the long s
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{_DIGIT}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = "") -> str:
    """Splits at changes of case. llama.cpp sees case only in ASCII, so any other letter counts as both."""
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    word = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{_DIGIT}{{1,{digits}}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


# DeepSeek-V2's words are of the letters that have a case, less those in these ranges.
_LEFT_OUT = (0x560, 0x588), (0x10C7, 0x10FF), (0x1C80, 0x1C8A), (0x2D00, 0x2D2D), (0xA790, 0xAB68)
_LEFT_OUT_ASTRAL = (0x10570, 0x105BC), (0x10D50, 0x10D85), (0x16E40, 0x1DF2A)
_RANGES = "".join(f"{chr(first)}-{chr(last)}" for first, last in (*_LEFT_OUT, *_LEFT_OUT_ASTRAL))
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_RANGES}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    r"[\u0800-\u9fa5\uac00-\ud7ff&&[^\s]]+",
    rf"{_DIGIT}+",
)
_MARKS = r"[\p{P}\p{S}&&[^~]]"  # to llama.cpp a tilde is no symbol
_DEEPSEEK_V3 = (
    rf"{_DIGIT}{{1,3}}",
    r"[\u3040-\u30ff\u4e00-\u9fa5]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}{_MARKS}]?[\p{{L}}\p{{M}}]+| ?{_MARKS}+[\r\n]*|{_SPACES}",
)

_RULES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, rf"{_DIGIT}+", "[0-9]{3}")),
    ("gpt-2", "mpt", "olmo"): PreTokenizer((_GPT2,)),
    ("refact", "smollm", "starcoder"): PreTokenizer((_DIGIT, _GPT2)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_gpt4(1),)),
    ("dbrx", "smaug-bpe"): PreTokenizer((_gpt4(3),)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer((_gpt4(3),), ignore_merges=True, add_bos=True),
    ("glm4",): PreTokenizer((_gpt4(3),), ignore_merges=True),
    ("tekken",): PreTokenizer((_by_case(1),), ignore_merges=True, add_bos=True),
    ("gpt-4o",): PreTokenizer((_by_case(3, f"{_CONTRACTION}?"),)),
    ("qwen35",): PreTokenizer((_gpt4(1, r"\p{L}\p{M}"),)),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_V2),
    ("deepseek-v3",): PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: rules for names, rules in _RULES.items() for name in names}
