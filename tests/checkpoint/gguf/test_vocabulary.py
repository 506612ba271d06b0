import functools
import json
import random

import pytest
import tokenizers
from gguf import TokenType

from tests import llama_cpp
from tests.chat.helpers import chat_ids
from tests.ggufs import Model
from warpsmith.checkpoint import open_checkpoint
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.tokenizer.gguf import read_tokenizer
from warpsmith.checkpoint.tokenizer.merging import merge
from warpsmith.checkpoint.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from warpsmith.errors import ArgumentError, FileError

CHAT = [{"role": "user", "content": "Hi"}]
LITERALS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "k><longer>": TokenType.USER_DEFINED,  # overlaps the one before, and wins though it starts later
    "     ": TokenType.USER_DEFINED,
    "<|im_end|>": TokenType.NORMAL,  # mislabelled, as in some real files
    "[PAD7]": TokenType.UNUSED,
}
ATOMS = [
    *"abeHTZ0179.,-/_$+<>|~`'\"([ \t\r\n",
    *["the", " the", "  ", "\r\n", "\n\n", "'s", "'S", "'ll", "'LL", "'re", "n't", "camelCase", "HTML", "12345", "..."],
    *"\xe9\xc9\xdf\u017f\u0416\u0436\u4e2d\u6587\u304b\ud55c\u0627\u0e01",  # letters, and the long s
    *"\xb2\xbd\u0663\u2167",  # numbers that are not ASCII digits
    *"\xa0\u2003\u3000\u2028\x85\x0b\x0c\x1c\u200b\ufeff\x7f",  # spaces, and things that only look it
    *"\u20ac\u2014\u2019\u2581\U0001f600\u200d",
    *["e\u0301", "\u0915\u093f"],  # combining marks
]


def awkward(seed, count, atoms=ATOMS):
    return "".join(random.Random(seed).choices(atoms, k=count))


@functools.cache
def trained(pieces):
    """Trained on text that is not cut into words, so that any wrong cut changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    texts = [awkward(seed, 40) for seed in range(1500)]
    if pieces:  # some characters are left to the byte tokens
        texts, alphabet = [text.replace(" ", "\u2581").replace("\u4e2d", "").replace("\n", "") for text in texts], []
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def metadata(pre=None, **changes):
    """Byte pairs that are cut by `pre`, or without it SentencePiece."""
    pieces = pre in (None, "gemma4")
    learned, merges = trained(pieces)
    kinds = dict(LITERALS)
    if pieces:
        kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(
        [*learned, *"\n" * (pre == "gemma4"), "\n\n", "camelHTML"], TokenType.NORMAL
    )  # no merges lead to these
    keys = {"tokens": list(kinds), "token_type": list(map(int, kinds.values())), "bos_token_id": 1, "eos_token_id": 2}
    if pre is None:  # with many ties
        keys |= {"model": "llama", "scores": [-float(index // 50) for index in range(len(kinds))]}
    else:
        keys |= {"model": "gemma4" if pieces else "gpt2", "pre": pre, "merges": merges}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items() if value is not None}


def tokenizer_of(values):
    return read_tokenizer(Settings("model.gguf", values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pre", "changes"),
    [
        *((pre, {}) for pre in PRE_TOKENIZERS),
        ("qwen2", {"add_bos_token": True, "add_eos_token": True}),
        ("llama-bpe", {"add_bos_token": False}),
        ("gemma4", {"add_bos_token": False}),
        (None, {}),
        (None, {"add_space_prefix": False, "add_bos_token": False}),
    ],
    ids=str,
)
def test_ids_equal_llama_cpps(path, pre, changes):
    values = metadata(pre, **changes)
    # Later builds read glm4 as its tokenizer.json does, which is by Llama 3's rules.
    theirs = metadata("llama-bpe", add_bos_token=False) if pre == "glm4" else values
    tokenizer, file = tokenizer_of(values), Model("llama", theirs, {}).write(path)
    mixed = awkward(1, 4000, [*ATOMS, *LITERALS, "<think><longer>"])
    for text in ("camelHTML " + awkward(0, 20000) + "  ", "<s>camelHTML</s> " + mixed):
        assert tokenizer.encode(text) == llama_cpp.tokenize(file, text)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["byte", "merged"])
def test_ids_equal_llama_cpps_when_tokens_are_missing(path, lost):
    values, text = metadata("qwen2"), awkward(5, 5000, [*"abethT' ", "the", "camelCase"])
    tokens, used = values["tokenizer.ggml.tokens"], tokenizer_of(values).encode(text)
    merged = sorted({index for index in used if tokens[index].isascii() and len(tokens[index]) > 1})
    assert merged
    for index in [tokens.index("e")] if lost == "byte" else merged[::2]:
        tokens[index] = f"[lost {index}]"
    assert tokenizer_of(values).encode(text) == llama_cpp.tokenize(Model("llama", values, {}).write(path), text)


def test_nothing_is_merged_across_a_byte_with_no_token():
    values = metadata("qwen2", tokens=["a", "b", "ab", "\udcff"], token_type=None, merges=["a b", "\udcff a", "a b"])
    assert tokenizer_of(values).encode("abacb") == [2, 0, 1]


def test_the_best_pair_is_joined_first_and_of_equals_the_leftmost():
    ranks = {"aa": 1, "bc": 0, "ab": 2, "abc": 3}
    assert merge("aaa", lambda left, right: ranks.get(left + right)) == ["aa", "a"]
    assert merge("abcab", lambda left, right: ranks.get(left + right)) == ["abc", "ab"]
    assert merge("", lambda left, right: 0) == []


@pytest.mark.parametrize("pre", ["qwen2", "gemma4", None])
def test_text_comes_back_whole_and_streamed(pre):
    tokenizer, text = tokenizer_of(metadata(pre)), " " + awkward(2, 300).replace("\u2581", "").replace("    ", "")
    ids, stream = tokenizer.encode(text), tokenizer.stream()
    assert tokenizer.decode(ids) == text
    assert "".join(map(stream.push, ids)) + stream.flush() == text
    assert tokenizer.decode([0, 1, 3, 6, 7, 10**6]) == "<think>"


def test_the_ids_and_chat_of_a_converted_checkpoint_are_its_own(model, path, folder):
    ours, theirs = open_checkpoint(model.write(path)), open_checkpoint(folder)
    text = awkward(3, 200) + "<|turn|>"
    assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
    assert chat_ids(ours.tokenizer, CHAT) == chat_ids(theirs.tokenizer, CHAT)
    assert ours.spec.end_tokens == theirs.spec.end_tokens


@pytest.mark.parametrize("template", ["{{ bos_token }}<think>", "<think>"])
def test_a_chat_has_one_start_token(template):
    templates = {"tokenizer.chat_template": template, "tokenizer.chat_template.tool_use": "{{ eos_token }}"}
    tokenizer = tokenizer_of(metadata("llama-bpe") | templates)
    assert chat_ids(tokenizer, CHAT) == [1, 3]
    assert chat_ids(tokenizer, CHAT, tools=[]) == [1, 2]


def test_a_file_that_names_no_way_to_cut_words_gets_llama_cpps_default(caplog):
    old = {key: value for key, value in metadata("qwen2").items() if not key.endswith(".pre")}
    assert tokenizer_of(old).encode(awkward(4, 200)) == tokenizer_of(metadata("default")).encode(awkward(4, 200))
    assert "too old" in caplog.text


def test_every_end_token_ends():
    assert tokenizer_of(metadata("qwen2", eot_token_id=4)).end_tokens == {2, 4, 6}


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [(["<|end|>", "<|call|>"], {0, 1}), (["<|end|>", "<|call|>", "<|return|>"], {1, 2}), (["<turn|>", "<|turn>"], {0})],
)
def test_ends_are_known_by_name_and_a_harmony_message_does_not_end_the_answer(tokens, ends):
    values = metadata("gpt-4o", tokens=tokens, token_type=None, eos_token_id=None, eot_token_id=0)
    assert tokenizer_of(values).end_tokens == ends


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "new"}, r'pre is "new", but .* qwen2'),
        ({"model": "bert"}, 'model is "bert"'),
        ({"merges": None}, "merges is missing"),
        ({"tokens": [1, 2]}, r"tokens is \[1, 2\], but should be a list of str"),
        ({"token_type": [1]}, "token_type .* one for each token"),
        ({"bos_token_id": 10**6}, "bos_token_id is 1000000"),
    ],
    ids=str,
)
def test_a_bad_vocabulary_is_named(changes, message):
    with pytest.raises(FileError, match=rf"tokenizer\.ggml\.{message}"):
        tokenizer_of(metadata(**{"pre": "llama-bpe"} | changes))


def test_a_character_with_no_token_is_named():
    tokenizer = tokenizer_of({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "\u2581"]})
    with pytest.raises(ArgumentError, match="text has 'c'"):
        tokenizer.encode("abc")


def test_ollamas_gemma_is_no_sentencepiece_and_lists_its_end_tokens():
    ollamas, text = tokenizer_of(metadata("gemma4", model="llama", eos_token_ids=[2, 300, -1])), awkward(3, 300)
    assert ollamas.encode(text) == tokenizer_of(metadata("gemma4")).encode(text)
    assert ollamas.end_tokens == tokenizer_of(metadata("gemma4")).end_tokens | {300}
