"""A repository on the Hugging Face hub: only the files asked for, and the cache when there is no network."""

import glob
import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfFileSystem, constants, hf_hub_download, model_info
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from warpsmith.checkpoint.folder import CONFIG_FILE, Folder
from warpsmith.checkpoint.gguf import check_headers
from warpsmith.checkpoint.gguf.header import Header, read_header
from warpsmith.checkpoint.gguf.mtp import head_files
from warpsmith.checkpoint.gguf.tensors import PART
from warpsmith.errors import FileError

# How long a start waits for the hub before it settles for the cache.
LISTING_SECONDS = 10

_COMPANIONS = ("mmproj", "imatrix")  # GGUF files that are not language models
# A drafter for speculative decoding has its kind at the start of its name or as its folder. Further on in a name, the
# word may also mean a whole model that includes one.
_DRAFT_KINDS = "(mtp|eagle3|dflash|dspark)"
_DRAFT = re.compile(rf"(^|/){_DRAFT_KINDS}[-/]", re.IGNORECASE)
_PERHAPS_DRAFT = re.compile(rf"[-._]{_DRAFT_KINDS}[-._]", re.IGNORECASE)

# The types to take where none is named: about four bits, then ever more, then ever fewer.
_PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "IQ4_XS", "Q4_K_S", "Q4_K", "IQ4_NL", "NVFP4", "MXFP4", "MXFP4_MOE", "Q4_0", "Q4_1"),
    *("Q5_K_M", "Q5_K_XL", "Q5_K_S", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("BF16", "F16", "F32"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "IQ3_M", "IQ3_S", "Q3_K_S", "IQ3_XS", "IQ3_XXS"),
    *("Q2_K_XL", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "Q2_0", "IQ1_M", "IQ1_S"),
)

_log = logging.getLogger(__name__)


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self._failure: Exception | None = None
        self._snapshot: Path | None = None
        try:
            self._files = [file.rfilename for file in model_info(name, timeout=LISTING_SECONDS).siblings or ()]
        except HFValidationError as error:
            raise FileError(f"{name} is not a valid hub id") from error
        except Exception as error:  # the types are those of whichever HTTP client this hub version uses
            self._failure, self._snapshot = error, _cached_snapshot(name)
            self._files = _files_in(self._snapshot) if self._snapshot else []

    def default_model(self) -> Folder | Path:
        """The safetensors checkpoint, or else one of the GGUF files. Those often have a config.json beside them."""
        models = _gguf_models(self._files)
        if CONFIG_FILE in self._files and (not models or any(file.endswith(".safetensors") for file in self._files)):
            return Folder(self._get(CONFIG_FILE).parent, self._fetch)
        if not models and self._failure:
            raise FileError(self._explain(self._failure)) from self._failure
        if not models:
            raise FileError(f"the hub's {self._name} has neither {CONFIG_FILE} nor a GGUF file of a language model")
        others = f"name one as {self._name}:QUANT, of {_tags(self._files)}"
        chosen = next(filter(None, (_named(models, tag) for tag in _PREFERRED)), models)
        if len({_stem(model) for model in chosen}) > 1:
            raise FileError(f"the hub's {self._name} holds GGUF files of which none is the obvious choice: {others}")
        _log.warning("Using %s. For another file, %s.", Path(_whole_first(chosen)).name, others)
        return self._fetch_parts(_whole_first(chosen))

    def fetch_gguf(self, tag: str) -> Path:
        """Fetch the GGUF file that has `tag` as its type, name or path. If it is split, every part is fetched."""
        named = _named(_gguf_models(self._files), tag)
        if not named and self._failure:
            raise FileError(f"{self._name}:{tag}: {self._explain(self._failure)}") from self._failure
        if not named:
            raise FileError(f"the hub's {self._name} has no GGUF file for {tag}; it has {_tags(self._files) or 'none'}")
        if len({_stem(model) for model in named}) > 1:
            raise FileError(f"{tag} matches {' and '.join(named)}; put one's name after {self._name}:")
        return self._fetch_parts(_whole_first(named))

    def fetch_head(self, model: Path) -> None:
        """Fetch the `mtp-` file that goes with a GGUF model, if there is one. The model runs without it too."""
        try:
            self._fetch(map(glob.escape, head_files(model.name, self._files)[:1]))
        except FileError as error:
            _log.warning("The MTP head is left out: %s.", error)

    def _fetch_parts(self, first: str) -> Path:
        parts = [first]
        if part := PART.search(first):
            pattern = f"{glob.escape(first[: part.start()])}-?????-of-{part[2]}.gguf"
            parts = sorted(file for file in self._files if fnmatchcase(file, pattern))
        cached = _cached_snapshot(self._name)
        if not (cached and all((cached / file).exists() for file in parts)):
            check_headers([self._header(file) for file in parts])
        self._fetch(map(glob.escape, parts))
        return self._get(first)

    def _header(self, file: str) -> Header:
        place = f"{self._name}/{file}"
        try:
            with HfFileSystem().open(place, block_size=0) as stream:
                return read_header(Path(place), stream)
        except FileError:
            raise
        except Exception as error:
            raise FileError(self._explain(error, file)) from error

    def _fetch(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            for file in self._files:
                if fnmatchcase(file, pattern):
                    self._get(file)

    def _get(self, file: str) -> Path:
        """Fetch a file into the cache, from the same commit as the first that was asked for."""
        if self._snapshot is None:
            # Asking by branch records which commit it names, and that is how an offline start finds it.
            self._snapshot = self._download(file, revision=None).parents[file.count("/")]
        elif not (self._snapshot / file).exists():
            self._download(file, revision=self._snapshot.name)
        return self._snapshot / file

    def _download(self, file: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(self._name, file, revision=revision))
        except Exception as error:
            raise FileError(self._explain(error, file)) from error

    def _explain(self, error: Exception, file: str | None = None) -> str:
        if isinstance(error, GatedRepoError):
            return f"the hub's {self._name} is gated: accept its terms there, then run `hf auth login`"
        if isinstance(error, RepositoryNotFoundError):
            return f"the hub has no public model {self._name}; if it is private, run `hf auth login`"
        reason = " ".join(str(error).split()) or type(error).__name__
        if file:
            return f"downloading {file} of {self._name} failed: {reason}"
        return f"no model of that name is cached or could be fetched from the hub: {reason}"


def _cached_snapshot(name: str) -> Path | None:
    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _gguf_models(files: Iterable[str]) -> list[str]:
    """Whole files, and the first parts of split ones."""
    models = (file for file in files if file.endswith(".gguf") and not any(word in file for word in _COMPANIONS))
    firsts = (file for file in models if not (part := PART.search(file)) or int(part[1]) == 1)
    return sorted(file for file in firsts if not _DRAFT.search(file))


def _named(models: list[str], tag: str) -> list[str]:
    exact = [model for model in models if model == tag]
    named = exact or [model for model in models if tag.lower() in (Path(model).name.lower(), _tag(model).lower())]
    ending = re.compile(rf"(^|[-.]){re.escape(tag)}$", re.IGNORECASE)  # Q4_K_XL also names UD-Q4_K_XL
    named = named or [model for model in models if ending.search(_stem(model))]
    return [model for model in named if not _PERHAPS_DRAFT.search(Path(model).name)] or named


def _whole_first(models: list[str]) -> str:
    """Some repositories have a model both whole and split."""
    return min(models, key=lambda model: bool(PART.search(model)))


def _stem(file: str) -> str:
    return PART.sub("", Path(file).name).removesuffix(".gguf")


def _tag(file: str) -> str:
    """The type that ends a file's name, such as Q4_K_M or UD-IQ4_XS."""
    match = re.search(r"(UD-)?[^-.]*$", _stem(file))
    return match[0] if match else ""


def _tags(files: Iterable[str]) -> str:
    return ", ".join(sorted({_tag(model) for model in _gguf_models(files)}))
