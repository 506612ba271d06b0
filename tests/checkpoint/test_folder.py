import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tests.checkpoints import edit_json, write_checkpoint
from tests.ggufs import convert
from tests.mtp import add_head, convert_with_head, split_off_head
from warpsmith.checkpoint import hub, open_checkpoint
from warpsmith.checkpoint.folder import find_model
from warpsmith.checkpoint.gguf import header
from warpsmith.errors import ArgumentError, FileError

COMMIT = "a" * 40
SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


class FakeHub:
    """Serves a folder as every repository, into a cache laid out as the real client's."""

    def __init__(self, source, cache):
        self.source, self.cache, self.downloads, self.failure = source, cache, [], None
        self.streamed = []

    def model_info(self, name, timeout):
        if self.failure:
            raise self.failure
        files = [path.relative_to(self.source).as_posix() for path in self.source.rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def open(self, place, block_size):
        self.streamed.append(file := place.split("/", 2)[2])
        return (self.source / file).open("rb")

    def download(self, name, file, revision):
        assert revision in (None, COMMIT)
        self.downloads.append(file)
        root = self.cache / f"models--{name.replace('/', '--')}"
        (root / "snapshots" / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (root / "refs").mkdir(exist_ok=True)
            (root / "refs" / "main").write_text(COMMIT)
        return shutil.copy(self.source / file, root / "snapshots" / COMMIT / file)


@pytest.fixture(autouse=True)
def fake_hub(folder, tmp_path, monkeypatch):
    fake = FakeHub(folder, tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(hub, "model_info", fake.model_info)
    monkeypatch.setattr(hub, "hf_hub_download", fake.download)
    monkeypatch.setattr(hub, "HfFileSystem", lambda: fake)
    monkeypatch.chdir(tmp_path)
    return fake


def test_only_the_needed_files_are_downloaded(fake_hub, tmp_path):
    fake_hub.source = write_checkpoint(tmp_path / "sharded", shard_size="300KB")
    needed = SMALL_FILES | {path.name for path in fake_hub.source.glob("model*")}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (fake_hub.source / name).touch()
    open_checkpoint("owner/name")
    assert sorted(fake_hub.downloads) == sorted(needed)


def test_random_weights_download_no_weights(fake_hub):
    open_checkpoint("owner/name", random_weights=True)
    assert set(fake_hub.downloads) == SMALL_FILES


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(fake_hub, folder):
    edit_json(folder / "config.json", model_type="gpt2")
    with pytest.raises(FileError, match="gpt2"):
        open_checkpoint("owner/name")
    assert fake_hub.downloads == ["config.json"]


def test_a_cached_model_opens_offline(fake_hub):
    online = open_checkpoint("owner/name")
    fake_hub.failure, fake_hub.downloads = ConnectionError("no route"), []
    offline = open_checkpoint("owner/name")
    assert offline.spec == online.spec
    assert offline.tokenizer is not None
    assert fake_hub.downloads == []


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (ConnectionError("no\nroute"), "no model of that name is cached .*: no route"),
        (RepositoryNotFoundError("404", response=MagicMock()), "the hub has no public model owner/name"),
        (GatedRepoError("403", response=MagicMock()), "the hub's owner/name is gated"),
    ],
    ids=["offline", "unknown", "gated"],
)
def test_hub_failures_are_told_apart(fake_hub, failure, message):
    fake_hub.failure = failure
    with pytest.raises(FileError, match=f"^there is no folder owner/name, and {message}"):
        open_checkpoint("owner/name")


@pytest.mark.parametrize("path", ["./modle", "modle", "../a/b", "a/b/c", "/no/such", "~/no/such/model", "a/b/"])
def test_a_mistyped_path_is_not_sent_to_the_hub(fake_hub, path):
    with pytest.raises(FileError, match=r"^there is no folder .*; a model is a folder"):
        open_checkpoint(path)
    assert fake_hub.downloads == []


def test_a_near_miss_is_suggested():
    with pytest.raises(FileError, match=r"did you mean model\?"):
        open_checkpoint("./modell")


def test_things_that_are_not_a_models_folder(folder, tmp_path):
    with pytest.raises(FileError, match="is a file, but should be a folder"):
        open_checkpoint(folder / "model.safetensors")
    with pytest.raises(FileError, match=r"has no config\.json"):
        open_checkpoint(tmp_path)
    with pytest.raises(ArgumentError, match="model is ''"):
        open_checkpoint("")


def test_opening_runs_no_code_from_the_checkpoint_and_never_imports_transformers(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    script = (
        "import sys, warpsmith;"
        "warpsmith.load(sys.argv[1], device='cpu').chat([{'role': 'user', 'content': 'Hi'}], max_tokens=1);"
        "print('transformers' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"


@pytest.fixture
def gguf_hub(fake_hub, folder, tmp_path):
    """A repository as people publish them. The model in its own folder is split."""
    fake_hub.source = tmp_path / "published"
    (fake_hub.source / "Q8_0").mkdir(parents=True)
    model = convert(folder)
    model.write(fake_hub.source / "Q8_0" / "Model-Q8_0.gguf", split_max_tensors=14)
    model.write(tmp_path / "whole.gguf")
    types = ("Q4_K", "Q4_K_M", "F16", "BF16", "Q2_K", "UD-Q2_K", "UD-Q4_K_XL")
    publish(fake_hub, *(f"Model-{kind}.gguf" for kind in types), "a.Q6_K.gguf", "b.Q6_K.gguf", "mmproj-Q8_0.gguf")
    publish(
        fake_hub, "mtp-Model-Q8_0.gguf", "eagle3-Model-Q5_0.gguf", "dflash-Model-F16.gguf", "Model-DFlash-Q2_K.gguf"
    )
    return fake_hub


def publish(fake_hub, *names):
    for name in names:
        (fake_hub.source / name).parent.mkdir(exist_ok=True, parents=True)
        (fake_hub.source / name).symlink_to(fake_hub.cache.with_name("whole.gguf"))


def test_a_split_gguf_is_fetched_whole_and_opens_offline(gguf_hub):
    online = open_checkpoint("owner/name:q8_0")
    assert gguf_hub.downloads == [f"Q8_0/Model-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    gguf_hub.failure, gguf_hub.downloads = ConnectionError("no route"), []
    assert open_checkpoint("owner/name:Q8_0").spec == online.spec
    with pytest.raises(FileError, match=r"owner/name:F16: no model of that name is cached .*: no route"):
        open_checkpoint("owner/name:F16")
    assert gguf_hub.downloads == []


def test_a_head_beside_a_gguf_is_fetched_only_if_it_is_wanted(fake_hub, tmp_path):
    folder = add_head(write_checkpoint(tmp_path / "hybrid", "qwen3_5_moe_text"))
    model, head = split_off_head(convert_with_head(folder, tmp_path / "scratch"))
    fake_hub.source = tmp_path / "published"
    files = {"Q8_0/Model-Q8_0.gguf": model, "MTP/mtp-Model-Q8_0.gguf": head, "MTP/mtp-Model-BF16.gguf": head}
    for name, contents in files.items():
        (fake_hub.source / name).parent.mkdir(parents=True, exist_ok=True)
        contents.write(fake_hub.source / name)
    assert open_checkpoint("owner/name:Q8_0").find_head() is None
    assert open_checkpoint("owner/name:Q8_0", with_head=True).find_head().origin.name == "mtp-Model-Q8_0.gguf"
    assert set(fake_hub.downloads) == set(list(files)[:2])


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K", "Model-Q4_K.gguf"),
        ("F16", "Model-F16.gguf"),
        ("Q2_K", "Model-Q2_K.gguf"),
        ("UD-Q2_K", "Model-UD-Q2_K.gguf"),
        ("Q4_K_XL", "Model-UD-Q4_K_XL.gguf"),
        ("b.Q6_K.gguf", "b.Q6_K.gguf"),
    ],
)
def test_a_type_names_one_file(gguf_hub, tag, file):
    assert find_model(f"owner/name:{tag}").name == file
    assert gguf_hub.downloads == [file]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/name:Q5_0", "has no GGUF file for Q5_0; it has BF16, F16, Q2_K, Q4_K, Q4_K_M, Q6_K, "),
        ("https://huggingface.co/owner/name/tree/v2", "names revision v2, but should name main"),
        ("https://example.com/owner/name", "^there is no folder .*; a model is a folder"),
        ("https://huggingface.co/datasets/owner/name", "^there is no folder .*; a model is a folder"),
        ("owner/name:Q4", "has no GGUF file for Q4; it has BF16, "),
        ("owner/name:Q6_K", "Q6_K matches a.Q6_K.gguf and b.Q6_K.gguf"),
        ("published/Model-F61.gguf", r"^there is no file .*did you mean published/Model-F16.gguf"),
        ("published", "to load a GGUF file, name it, as in published/Model-BF16.gguf"),
    ],
)
def test_a_gguf_that_is_not_named_clearly_is_not_guessed(gguf_hub, model, message):
    with pytest.raises(FileError, match=message):
        open_checkpoint(model)
    assert gguf_hub.downloads == []


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("https://huggingface.co/owner/name", "Model-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/name/tree/main/", "Model-Q4_K_M.gguf"),
        ("hf.co/owner/name:F16", "Model-F16.gguf"),
        ("hf://owner/name/Model-DFlash-Q2_K.gguf", "Model-DFlash-Q2_K.gguf"),
        ("https://huggingface.co/owner/name/resolve/main/a%2EQ6_K.gguf?download=true", "a.Q6_K.gguf"),
        ("huggingface.co/owner/name/blob/main/Q8_0/Model-Q8_0-00001-of-00002.gguf", "Model-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_an_address_on_the_hub_names_a_model(gguf_hub, url, file):
    assert find_model(url).name == file


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("config.json M-Q8_0.gguf M-Q4_K_M.gguf M-IQ2_M.gguf mtp-M-Q4_K_M.gguf", "M-Q4_K_M.gguf"),
        ("M-BF16.gguf M-UD-Q4_K_XL.gguf MTP/M-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf"),
        ("M-MTP-F16.gguf M-MTP-Q8_0.gguf", "M-MTP-Q8_0.gguf"),
        ("model.gguf mmproj-F16.gguf", "model.gguf"),
        ("M-IQ1_S.gguf M-IQ2_M.gguf", "M-IQ2_M.gguf"),
        ("M-Large.gguf M-Small.gguf", None),
    ],
)
def test_a_repository_of_gguf_files_gives_one_and_says_which(gguf_hub, tmp_path, caplog, files, chosen):
    gguf_hub.source = tmp_path / "other"
    publish(gguf_hub, *files.split())
    if chosen is None:
        with pytest.raises(FileError, match=r"name one as owner/name:QUANT, of Large, Small$"):
            find_model("owner/name")
        return
    assert (find_model("owner/name").name, gguf_hub.downloads) == (chosen, [chosen])
    assert caplog.messages[0].startswith(f"Using {chosen}. For another file, name one as owner/name:QUANT")


def test_safetensors_are_taken_before_gguf_files_beside_them(fake_hub, folder):
    (folder / "Model-Q4_K_M.gguf").touch()
    assert find_model("hf.co/owner/name").path.name == COMMIT


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: setattr(model, "architecture", "mamba"), 'general.architecture is "mamba"'),
        (lambda model: model.metadata.update({"qwen3moe.expert_used_count": 99}), "expert_used_count is 99"),
        (lambda model: model.metadata.update({"tokenizer.ggml.pre": "new"}), 'pre is "new"'),
        (lambda model: model.metadata.update({"prism.hadamard.version": 1}), "Hadamard transform"),
        (lambda model: model.tensors.update(last=(np.zeros((1, 292), np.uint8), "Q8_K")), "00002.gguf: last is Q8_K"),
    ],
    ids=["architecture", "setting", "tokenizer", "rotated", "type"],
)
def test_a_gguf_that_cannot_run_is_refused_before_it_is_downloaded(gguf_hub, folder, monkeypatch, edit, message):
    monkeypatch.setattr(header, "FIRST_READ_BYTES", 100)
    edit(model := convert(folder))
    model.write(gguf_hub.source / "Model-Q3_K.gguf", split_max_tensors=15)
    with pytest.raises(FileError, match=f"^owner/name/Model-Q3_K-.*{message}"):
        open_checkpoint("owner/name:Q3_K")
    assert gguf_hub.downloads == []


def test_a_header_that_ends_early_is_refused_and_a_cached_one_is_not_fetched_again(gguf_hub, tmp_path):
    (gguf_hub.source / "Model-Q3_K.gguf").write_bytes((tmp_path / "whole.gguf").read_bytes()[:1000])
    with pytest.raises(FileError, match="is truncated: 1,000 bytes"):
        find_model("owner/name:Q3_K")
    assert find_model("owner/name:F16") == find_model("owner/name:F16")
    assert gguf_hub.streamed == ["Model-Q3_K.gguf", "Model-F16.gguf"]
