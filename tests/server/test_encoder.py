import tokenizers

from warpsmith.checkpoint import Tokenizer, open_checkpoint
from warpsmith.checkpoint.tokenizer_files import JsonVocabulary
from warpsmith.server import encoder
from warpsmith.server.encoder import ChatEncoder

TURNS = [{"role": "user", "content": f"Turn {index}, in 東京{' ' * (index % 2)}"} for index in range(120)]


def test_only_new_turns_are_tokenized(folder, monkeypatch):
    tokenizer = open_checkpoint(folder).tokenizer
    chats, expected = ChatEncoder(tokenizer), tokenizer.chat(TURNS)
    chats.encode(tokenizer.render(TURNS[:-1]))
    texts, encode = [], JsonVocabulary.encode
    monkeypatch.setattr(JsonVocabulary, "encode", lambda self, *given: texts.append(given[0]) or encode(self, *given))
    assert chats.encode(tokenizer.render(TURNS)) == expected
    assert 0 < len("".join(texts)) < 100


def test_it_remembers_only_so_much(folder, monkeypatch):
    monkeypatch.setattr(encoder, "_REMEMBERED_CHARACTERS", 200)
    tokenizer = open_checkpoint(folder).tokenizer
    chats = ChatEncoder(tokenizer)
    assert chats.encode(tokenizer.render(TURNS)) == tokenizer.chat(TURNS)
    assert 0 < sum(map(len, chats._known)) <= 200


def test_sentence_pieces_are_spelled_with_their_spaces_and_bytes():
    tokens = ["</s>", "▁a", "b", "▁", "<0xC3>", "<0xA9>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.add_special_tokens(["</s>"])
    spell = Tokenizer(JsonVocabulary(backend), {}, {}, frozenset()).vocabulary.spell
    assert [spell(token, False) for token in range(7)] == [b"", b" a", b"b", b" ", b"\xc3", b"\xa9", b""]
    assert spell(0, True) == b"</s>"
