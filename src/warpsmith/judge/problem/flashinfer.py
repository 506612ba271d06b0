"""FlashInfer-Bench's layout. Its definitions are SOL-ExecBench's, and each workload is a trace that has no result."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge.problem.documents import Document, read_document, read_documents

_EVERY_VALUE = {"required_matched_ratio": 1.0}  # its default; the bounds are SOL-ExecBench's too


def data_set_of(definition: Path) -> Path | None:
    """The folder that holds `definitions/` and `workloads/`, if the file is somewhere under the first."""
    return next((folder.parent for folder in definition.absolute().parents if folder.name == "definitions"), None)


def workloads(root: Path, definition: Path) -> Iterator[Document]:
    name, folder = read_document(definition).member("name").value, root / "workloads"
    files = sorted(folder.rglob("*.jsonl"))
    named = [file for file in files if file.stem == name]  # as is usual; otherwise every file is searched
    traces = (trace for file in named or files for trace in read_documents(file))
    found = [trace.member("workload") for trace in traces if trace.member("definition").value == name]
    if not found:
        raise FileError(f"{folder} has no workload of the definition {name!r}")
    for entry in found:
        yield (
            replace(entry, value={"tolerance": _EVERY_VALUE} | entry.value) if isinstance(entry.value, dict) else entry
        )
