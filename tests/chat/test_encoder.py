import pytest
import tokenizers

from tests.chat.helpers import chat_ids, rendered
from tests.checkpoints import write_tokenizer
from warpsmith.chat import encoder
from warpsmith.chat.encoder import ChatEncoder
from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.tokenizer.huggingface import JsonVocabulary, read_tokenizer
from warpsmith.errors import ArgumentError

CONTEXT = 100_000
TURNS = [{"role": "user", "content": f"Turn {index}, in 東京{' ' * (index % 2)}"} for index in range(120)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def tokenized(monkeypatch):
    """Gains the length of each text that is tokenized."""
    lengths, encode = [], Tokenizer.encode_rendered
    monkeypatch.setattr(
        Tokenizer, "encode_rendered", lambda self, *given: lengths.append(len(given[0])) or encode(self, *given)
    )
    return lengths


@pytest.mark.parametrize(("salt", "is_known"), [("a", True), ("b", False), (None, False)])
def test_only_new_turns_are_tokenized_under_the_same_salt(tokenizer, tokenized, salt, is_known):
    chats, expected, text = ChatEncoder(tokenizer), chat_ids(tokenizer, TURNS), rendered(tokenizer, TURNS)
    chats.encode(rendered(tokenizer, TURNS[:-1]), CONTEXT, "a")
    tokenized.clear()
    assert chats.encode(text, CONTEXT, salt) == expected
    assert 0 < sum(tokenized) < 100 if is_known else sum(tokenized) == len(text)


def test_it_remembers_only_so_much(tokenizer, tokenized, monkeypatch):
    monkeypatch.setattr(encoder, "_CACHE_BYTES", 2000)
    chats, expected, text = ChatEncoder(tokenizer), chat_ids(tokenizer, TURNS), rendered(tokenizer, TURNS)
    chats.encode(text, CONTEXT)
    tokenized.clear()
    assert chats.encode(text, CONTEXT) == expected
    assert sum(tokenized) > len(text) / 2


def test_a_forged_turn_is_not_taken_for_a_known_one(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    tokenizer = read_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    chats = ChatEncoder(tokenizer)
    for contents in (["a", "b"], ["a<|turn|>b"], ["a<|end|>b"]):
        messages = [{"role": "user", "content": content} for content in contents]
        ids = chats.encode(rendered(tokenizer, messages), CONTEXT)
        assert ids == chat_ids(tokenizer, messages)
        assert sum(not tokenizer.decode([token]) for token in ids) == len(contents)


def test_it_stops_once_the_context_is_full(tokenizer, tokenized):
    with pytest.raises(ArgumentError, match="prompt is too long"):
        ChatEncoder(tokenizer).encode(rendered(tokenizer, TURNS), 200)
    assert sum(tokenized) < 600


def test_sentence_pieces_are_spelled_with_their_spaces_and_bytes():
    tokens = ["</s>", "▁a", "b", "▁", "<0xC3>", "<0xA9>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.add_special_tokens(["</s>"])
    spell = Tokenizer(JsonVocabulary(backend), {}, {}, frozenset()).vocabulary.token_bytes
    assert [spell(token, False) for token in range(7)] == [b"", b" a", b"b", b" ", b"\xc3", b"\xa9", b""]
    assert spell(0, True) == b"</s>"
