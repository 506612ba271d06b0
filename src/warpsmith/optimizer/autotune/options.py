"""`warpsmith optimize --tune`: the plan that ships, with the models and the device of the command line."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from warpsmith.checkpoint import open_checkpoint
from warpsmith.errors import ArgumentError
from warpsmith.formats import encodable
from warpsmith.judge.problem.documents import read_text
from warpsmith.optimizer.autotune.cases import Model
from warpsmith.optimizer.autotune.discover import gpu_to_tune
from warpsmith.optimizer.front_matter import FrontMatter
from warpsmith.optimizer.scaffold import write_all

SHIPPED_PLAN = Path(__file__).with_name("plan.md")


class TuneOptions:
    def __init__(self, models: Sequence[str], quantize: str | None, device: str | None) -> None:
        if quantize and not models:
            raise ArgumentError("--quantize needs --model, whose weights it rounds")
        if not all(models):
            raise ArgumentError("--model is empty; it should be a hub id, a folder or a GGUF file")
        if device and not re.fullmatch(r"cuda(:[0-9]+)?", device):
            raise ArgumentError(f"--device is {device!r}; it should be cuda or cuda:N, since only a GPU has tiles")
        # A plan's paths start from its own folder.
        names = (os.path.abspath(model) if os.path.exists(model) else model for model in models)  # noqa: PTH100, PTH110
        self._models = tuple(Model(model=name, quantize=quantize and encodable(quantize)) for name in names)
        self._device = device

    def write(self, path: Path) -> list[Path]:
        text = read_text(SHIPPED_PLAN)
        if self._models:
            written = "tune:\n" + "".join(f"  - {_flow(model)}\n" for model in self._models)
            text = re.sub(r"^tune:\n( .*\n)+", lambda _: written, text, flags=re.MULTILINE)
        write_all({path: text.replace("# device: cuda:0", f"device: {self._device}") if self._device else text})
        return [path]

    def plan_in(self, folder: Path) -> Path:
        """A job's own copy, which may have been edited since."""
        gpu_to_tune(self._device)
        if not os.path.lexists(path := folder / "PLAN.md"):
            for model in self._models:
                open_checkpoint(model.model)  # so that a misspelt one leaves no plan behind
            return self.write(path)[0]
        settings = FrontMatter(path).settings()
        listed = {(one.model, one.quantize) for one in settings.tune if isinstance(one, Model)}
        missing = any((model.model, model.quantize) not in listed for model in self._models)
        if missing or not settings.tune or self._device not in (None, settings.device):
            raise ArgumentError(f"{path} is the plan of another job; edit it, or name another folder with --out")
        return path


def _flow(model: Model) -> str:
    fields = model.model_dump(mode="json", exclude_none=True)
    return "{" + ", ".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()) + "}"
