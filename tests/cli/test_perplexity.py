import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from tests.checkpoints import edit_tensors, reference_logits, reference_model, write_checkpoint
from warpsmith.bench.perplexity import windows
from warpsmith.cli import main

TEXT = "Tromsø lies far to the north.\nIts winters are dark, and its summers have no night.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=256)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text").write_text(TEXT, "utf-8")
    return path


@pytest.fixture
def figures(text, capsys):
    def run(model, *flags):
        assert main(["perplexity", str(model), str(text), "--device", "cpu", "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def tokens_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


def edited(folder, tmp_path, edit):
    edit_tensors(copy := shutil.copytree(folder, tmp_path / "edited"), edit)
    return copy


@pytest.mark.parametrize("start_token", [False, True])
def test_perplexity_is_that_of_transformers(folder, tmp_path, text, figures, start_token):
    if start_token:
        folder = shutil.copytree(folder, tmp_path / "model")
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
        backend.save(str(folder / "tokenizer.json"))
    ids, got = torch.tensor([tokens_of(folder)]), figures(folder)
    assert got["tokens"] == len(TEXT.encode()) - 1 + start_token
    assert got["perplexity"] == pytest.approx(reference_model(folder)(ids, labels=ids).loss.exp().item(), rel=1e-4)
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert figures(folder) == got


@pytest.mark.parametrize("start", [[], [-1]])
def test_each_token_is_scored_once_after_at_least_half_a_window(start):
    for size in (4, 5, 16):
        for length in range(40):
            scored = []
            for tokens, count in windows(list(range(length)), start, size):
                assert tokens == [*start, *range(tokens[len(start)], tokens[-1] + 1)]
                assert len(tokens) == min(size, len(start) + length)
                assert not scored or count <= size / 2
                scored += tokens[-count:]
            assert scored == list(range(0 if start else 1, length))


def test_a_comparison_over_several_windows_is_that_of_transformers(folder, tmp_path, figures):
    other = edited(folder, tmp_path, lambda tensors: tensors["model.norm.weight"][::9].zero_())
    got, cut = figures(other, "--against", folder, "--context", 64), list(windows(tokens_of(folder), [], 64))
    ours, theirs = (
        torch.cat([reference_logits(model, one.tokens)[-one.scored - 1 : -1] for one in cut]).log_softmax(1)
        for model in (other, folder)
    )
    divergence = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    losses = [torch.nn.functional.nll_loss(one, torch.tensor(tokens_of(folder)[1:])) for one in (ours, theirs)]
    expected = {
        "kl_divergence": divergence,
        "top_token_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean(),
        "reference_perplexity": losses[1].exp(),
        "perplexity_ratio": (losses[0] - losses[1]).exp(),
    }
    assert {name: got[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-3)
    assert 0 < got["top_token_agreement"] < 1


def test_quantize_leaves_the_reference_alone(folder, text, figures, capsys):
    got = figures(folder, "--against", folder, "--quantize", "MXFP4")
    assert got["kl_divergence_99"] > got["kl_divergence"] > 0
    assert main(["perplexity", str(folder), str(text), "--device", "cpu", "--against", str(folder)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1].startswith(f"Perplexity {got['reference_perplexity']:.4f} ± ")
    assert {"KL divergence, mean 0.000000 ± 0.000000", "Top-token agreement 100.00% ± 0.00%"} < set(lines)


def test_another_vocabulary_and_damaged_weights_are_errors(folder, tmp_path, text, capsys):
    other = edited(folder, tmp_path, lambda tensors: tensors["model.norm.weight"][0].fill_(torch.nan))
    assert main(["perplexity", str(other), str(text), "--device", "cpu"]) == 1
    backend = tokenizers.Tokenizer.from_file(str(other / "tokenizer.json"))
    backend.add_tokens(["north"])
    backend.save(str(other / "tokenizer.json"))
    assert main(["perplexity", str(folder), str(text), "--device", "cpu", "--against", str(other)]) == 2
    out, err = capsys.readouterr()
    assert (out, "NaN" in err, "one vocabulary" in err) == ("", True, True)


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b" \n", "empty"), (b"caf\xe9", "UTF-8")])
def test_a_bad_text_is_refused_before_the_model_is_opened(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert main(["perplexity", str(tmp_path / "absent"), str(tmp_path / "text")]) == 2
    assert message in capsys.readouterr().err
