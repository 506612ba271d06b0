from dataclasses import replace

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.helpers import chat_ids
from tests.checkpoints import VOCABULARY, edit_json, write_tokenizer
from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.tokenizer.huggingface import JsonVocabulary, read_tokenizer
from warpsmith.errors import ArgumentError, FileError

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Où est 東京?"},
    {"role": "assistant", "content": "Là."},
    {"role": "user", "content": "Merci"},
]
TOOLS = [{"name": "météo", "description": "a < b", "args": {"z": 1, "a": 2}}]

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return read_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def sentencepiece():
    """As Mixtral's: spaces belong to words, the first is dropped, and unknown characters become bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    return Tokenizer(JsonVocabulary(backend), {}, {}, frozenset())


def streamed(tokenizer, ids):
    stream = tokenizer.stream()
    return [*map(stream.push, ids), stream.flush()]


def assert_chat_equals_transformers(folder, **options):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(MESSAGES, **{"add_generation_prompt": True} | options)
    assert chat_ids(read_tokenizer(folder), MESSAGES, **options) == expected["input_ids"]


def test_a_character_over_several_tokens_streams_whole(byte_level):
    assert streamed(byte_level, byte_level.encode("aé🙂")) == ["a", "", "é", "", "", "", "🙂", ""]


def test_a_character_cut_short_is_flushed_as_a_replacement(byte_level):
    assert streamed(byte_level, byte_level.encode("a🙂")[:-2]) == ["a", "", "", "\ufffd"]


@seeded
@given(st.lists(st.integers(0, VOCABULARY - 1), max_size=30))
def test_any_ids_stream_as_they_decode(byte_level, ids):
    assert "".join(streamed(byte_level, ids)) == byte_level.decode(ids)


@seeded
@given(st.lists(st.sampled_from(["a", "b", " ", "é", "東", "🙂", "<s>"]), max_size=12))
def test_streaming_keeps_the_spaces_of_sentencepiece(sentencepiece, parts):
    ids = sentencepiece.encode("".join(parts))
    assert "".join(streamed(sentencepiece, ids)) == sentencepiece.decode(ids)


@pytest.mark.parametrize("text", ["\ufffd", "\n", "<s>"])
@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_long_run_streams_at_a_steady_cost(request, monkeypatch, kind, text):
    tokenizer = replace(request.getfixturevalue(kind))  # a copy, which has cached nothing
    decode, counts = tokenizers.Tokenizer.decode, []
    ids = tokenizer.encode(text * 500)
    whole = tokenizer.decode(ids)
    monkeypatch.setattr(
        tokenizers.Tokenizer,
        "decode",
        lambda self, ids, **options: counts.append(len(ids)) or decode(self, ids, **options),
    )
    *pieces, rest = streamed(tokenizer, ids)
    assert ("".join(pieces), rest) == (whole, "")
    assert 0 < sum(counts) < 5 * len(ids)


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token is defined }}|{{ documents is none }}",
        "{{ tools | tojson }}{{ messages | tojson(indent=2) }}{{ tools | tojson(sort_keys=true) }}",
        "{{ strftime_now('%Y') }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}",
        "{% for m in messages %}\n  {% if m.role %}\n  {{ m.content }}\n  {% endif %}\n{% endfor %}\n",
        "{{ add_generation_prompt }}{{ enable_thinking }}",
    ],
    ids=["special tokens", "tojson", "date", "loop controls", "generation", "whitespace", "variables"],
)
def test_templates_render_as_in_transformers(tmp_path, template):
    pad = {"__type": "AddedToken", "content": "<|turn|>"}
    write_tokenizer(tmp_path, chat_template=template, pad_token=pad)
    assert_chat_equals_transformers(tmp_path, tools=TOOLS, enable_thinking=False)


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"chat_template": "rag"}], ids=str)
@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, options, in_files):
    names = ("default", "tool_use", "rag")
    write_tokenizer(tmp_path, chat_template=[{"name": name, "template": f"inline {name}"} for name in names])
    if in_files:
        (tmp_path / "chat_template.jinja").write_bytes(b"from\r\na file\r\n")
        (tmp_path / "additional_chat_templates").mkdir()
        for name in names[1:]:
            (tmp_path / "additional_chat_templates" / f"{name}.jinja").write_text(f"file {name}")
    assert_chat_equals_transformers(tmp_path, **options)


def test_special_tokens_from_the_older_file(tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "special_tokens_map.json", eos_token={"content": "<|turn|>"})
    assert_chat_equals_transformers(tmp_path)


def test_tokens_added_in_the_config_alone(tmp_path):
    added = {"260": {"content": "<b>", "special": False}, "259": {"content": "<a>", "special": True}}
    write_tokenizer(tmp_path, added_tokens_decoder=added, chat_template="<a><b>")
    assert_chat_equals_transformers(tmp_path)
    assert read_tokenizer(tmp_path).encode("<a><b>") == [259, 260]
    assert read_tokenizer(tmp_path).decode([259, 260]) == "<b>"


def test_the_start_token_is_added_once_and_nothing_is_cut(tmp_path):
    path = str(write_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(path)
    tokenizer = read_tokenizer(tmp_path)
    plain = tokenizer.encode("abcdefgh", special=False)
    assert len(plain) == 8
    assert tokenizer.encode("abcdefgh") == [1, *plain]
    assert chat_ids(tokenizer, MESSAGES).count(1) == 1


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", ArgumentError, "Roles must alternate"),
        ("\n{% for %}", FileError, r"tokenizer_config\.json is not valid Jinja: line 2"),
        ("{{ messages.append(1) }}", FileError, "templates may not"),
        ("{{ messages.__class__.__name__ }}", FileError, "templates may not"),
        (None, ArgumentError, "no chat template"),
        ([{"name": "rag", "template": "x"}], ArgumentError, "should be one of rag"),
    ],
)
def test_a_template_that_cannot_render_says_why(tmp_path, template, error, message):
    tokenizer = read_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    with pytest.raises(error, match=message):
        chat_ids(tokenizer, MESSAGES)


@pytest.mark.parametrize("messages", ["Hello", [], ["Hello"], [{"content": "Hi"}], [{"role": "user"}]], ids=str)
def test_malformed_messages(byte_level, messages):
    with pytest.raises(ArgumentError, match=r"messages.* should be"):
        chat_ids(byte_level, messages)


def test_text_that_is_not_unicode(byte_level):
    with pytest.raises(ArgumentError, match="at index 3"):
        byte_level.encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_a_damaged_vocabulary_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(FileError, match=r"tokenizer\.json is not a valid tokenizer"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("unit", ["a ", "<|end|>", "東京\n"])
def test_a_long_text_is_counted_exactly_before_it_is_encoded_whole(byte_level, unit):
    text = unit * (150_000 // len(unit))
    ids = byte_level.encode(text, special=False)
    assert byte_level.encode(text, special=False, context=len(ids) + 1) == ids
    with pytest.raises(ArgumentError, match=f"it has {len(ids)} tokens or more"):
        byte_level.encode(text, special=False, context=len(ids))
