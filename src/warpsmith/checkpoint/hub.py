"""A repository on the Hugging Face hub: only the files asked for, and the cache when there is no network."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from warpsmith.checkpoint.folder import CONFIG_FILE
from warpsmith.errors import FileError

# How long a start waits for the hub before it settles for the cache.
LISTING_SECONDS = 10


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self._files: list[str] = []
        try:
            listing = model_info(name, timeout=LISTING_SECONDS)
        except HFValidationError as error:
            raise FileError("it is not a valid hub id") from error
        except Exception as error:  # the types are those of whichever HTTP client this hub version uses
            cached = try_to_load_from_cache(name, CONFIG_FILE)
            if not isinstance(cached, str):
                raise FileError(self._explain(error)) from error
            self.path = Path(cached).parent
            return
        self._files = [file.rfilename for file in listing.siblings or ()]
        if CONFIG_FILE not in self._files:
            raise FileError(f"the hub's {name} has no {CONFIG_FILE}, so it is not a safetensors checkpoint")
        # Asking by branch records which commit it names, and that is how an offline start finds it.
        self.path = self._download(CONFIG_FILE, revision=None).parent

    def fetch(self, patterns: Iterable[str]) -> None:
        """Download the files that match and are not cached yet, from the same commit as config.json."""
        for pattern in patterns:
            for file in self._files:
                if fnmatchcase(file, pattern) and not (self.path / file).exists():
                    self._download(file, revision=self.path.name)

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
