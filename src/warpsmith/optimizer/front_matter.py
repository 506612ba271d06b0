"""Reading the YAML at the top of a plan, with errors that name the file, the line and the field."""

import difflib
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from warpsmith.errors import FileError
from warpsmith.judge.problem.documents import read_text
from warpsmith.optimizer.autotune.cases import SUBJECT_KINDS
from warpsmith.optimizer.fields import Fields
from warpsmith.optimizer.settings import VERSION, Settings
from warpsmith.validation import field_name, requirement

Location = tuple[str | int, ...]

_OPENING = re.compile(r"\s*---[ \t]*\n")
_CLOSING = re.compile(r"^(---|\.\.\.)[ \t]*(\n|\Z)", re.MULTILINE)
_CURLY_QUOTES = tuple("\u201c\u201d\u2018\u2019\u201e")
_NO_BREAK_SPACE = re.compile(r"^[^#\n]*\xa0", re.MULTILINE)  # YAML would take it for a letter
_MAX_VALUES = 100_000  # aliases can make a short text endless


class FrontMatter:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        if not (opening := _OPENING.match(text)):
            raise FileError(f"{path}, line 1: a plan should open with ---; `warpsmith optimize --init` writes one")
        first_line = opening[0].count("\n")
        if not (closing := _CLOSING.search(text, opening.end())):
            raise FileError(f"{path}, line {first_line}: the settings that start here should end with a line of ---")
        self.body = text[closing.end() :]
        self._lines: dict[Location, int] = {(): first_line}
        # Blank lines stand in for the opening, so that YAML's line numbers are the file's.
        written = "\n" * first_line + text[opening.end() : closing.start()]
        if found := _NO_BREAK_SPACE.search(written):
            line = written.count("\n", 0, found.end()) + 1
            raise FileError(f"{path}, line {line}: it holds a no-break space, which should be a plain space")
        self._value = self._parse(written)

    def settings(self) -> Settings:
        if not isinstance(self._value, dict):
            raise self.error((), "should be lines such as `problems: [problems/*]`")
        if (version := self._value.pop("version", None)) not in (None, str(VERSION)):
            raise self.error(("version",), f"is {version}; this Warpsmith reads version {VERSION}")
        try:
            return Settings.model_validate(self._value)
        except ValidationError as invalid:
            # A misspelt name explains the missing one.
            raise self._explain(min(invalid.errors(), key=lambda fault: fault["type"] != "extra_forbidden")) from None

    def error(self, location: Location, complaint: str) -> FileError:
        known = next(location[:end] for end in range(len(location), -1, -1) if location[:end] in self._lines)
        field = field_name(location)
        return FileError(f"{self.path}, line {self._lines[known]}: {field or 'the settings'} {complaint}")

    def _parse(self, text: str) -> Any:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            return {} if root is None else self._plain(root, ())
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            line = min(mark.line + 1, text.rstrip().count("\n") + 1) if mark else self._lines[()]
            fault = f"{error.problem}. Close every bracket, and put a value that holds *, {{ or a colon in quotes"
            if mark and text.startswith("\t", mark.index):
                line, fault = mark.line + 1, "it holds a tab, which should be spaces"
        except yaml.reader.ReaderError as error:
            line, fault = text.count("\n", 0, error.position) + 1, "it holds a control character"
        except RecursionError:
            line, fault = self._lines[()], "it is nested too deeply"
        raise FileError(f"{self.path}, line {line}: not valid YAML: {fault}")

    def _plain(self, node: yaml.Node, location: Location) -> Any:
        """Convert a YAML node, and record its line.

        Scalars stay text, as YAML would read 1:30 as 90 and 3.10 as 3.1.
        """
        self._lines.setdefault(location, node.start_mark.line + 1)
        if len(self._lines) > _MAX_VALUES:
            raise self.error((), f"should hold at most {_MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            members = {}
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else "?"
                self._lines[(*location, name)] = key.start_mark.line + 1
                if name in members:
                    raise self.error((*location, name), "is given twice")
                members[name] = self._plain(value, (*location, name))
            return members
        if node.value.startswith(_CURLY_QUOTES):
            raise self.error(location, 'is in curly quotes; it should be in straight ones (")')
        return None if node.tag.endswith(":null") else node.value

    def _explain(self, fault: Any) -> FileError:
        steps, found = fault["loc"], fault["input"]
        tagged = steps[:1] in (("workers",), ("tune",))
        location = steps[:2] + steps[3:] if tagged else steps  # less pydantic's tag of the kind
        match fault["type"]:
            case "missing":
                return self.error(location, "is missing")
            case "union_tag_not_found" | "union_tag_invalid":
                state = f"is {fault['ctx']['tag']!r}" if "tag" in fault["ctx"] else "is missing"
                return self.error((*location, "kind"), f"{state}; it should be {_KINDS[steps[0]]}")
            case "extra_forbidden":
                close = difflib.get_close_matches(location[-1].lower(), set(_names(Fields)) - {location[-1]}, 1)
                return self.error(location, "is not a setting here" + (f"; did you mean {close[0]}?" if close else ""))
            case "string_pattern_mismatch":
                advice = f"it should be {_PATTERNS[location[-1]]}"
            case _:
                advice = requirement(fault)
        # Someone will write the key itself where its variable's name belongs.
        shown = "not valid" if "key_env" in location or isinstance(found, dict) else reprlib.repr(found)
        return self.error(location, f"is {shown}; {advice}")


_KINDS = {"workers": "search, model or command", "tune": SUBJECT_KINDS}
_PATTERNS = {
    "device": "cpu, cuda or cuda:N",
    "key_env": "the name of an environment variable, not the key",
    "url": "an address that starts with http:// or https://",
}


def _names(fields: type[Fields]) -> Iterator[str]:
    yield from fields.model_fields
    for kind in fields.__subclasses__():
        yield from _names(kind)
