"""The manual's links lead somewhere, its commands exist, and the README's program runs."""

import re
from pathlib import Path

import pytest
import typer

import warpsmith
from tests.chat.helpers import scripted
from tests.checkpoints import write_checkpoint
from warpsmith.cli import app

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "problems/README.md", *MANUAL]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each link's file or folder, and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_pages_that_the_source_names_exist():
    sources = [path for suffix in ("py", "cu", "cuh") for path in (ROOT / "src").rglob(f"*.{suffix}")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_each_command_in_the_manual_exists_with_its_flags():
    root, text = typer.main.get_command(app), "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    lines, wrong = re.findall(r"(?:^|`)warpsmith ([a-z][^`#\n]*)", text, re.MULTILINE), []
    for line in lines:
        command, words = root, line.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        wrong += [line for word in words if word.startswith("--") and word.partition("=")[0] not in flags]
    assert lines
    assert not wrong


def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(warpsmith, "load", lambda name: scripted(write_checkpoint(tmp_path), "A whole answer. " * 9))
    blocks, names = re.findall(r"^```python\n(.*?)^```", PAGES[0].read_text("utf-8"), re.DOTALL | re.MULTILINE), {}
    exec("".join(blocks), names)
    assert capsys.readouterr().out == "A whole answer. " * 9 + "\n"
    assert names["y"].shape == names["x"].shape
