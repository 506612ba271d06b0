"""Write a grammar in llguidance's dialect of Lark. Each method returns an expression, and adds the rules it needs."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from warpsmith.chat.formats.conversation import Json, Output
from warpsmith.chat.formats.reader import TAG
from warpsmith.errors import ArgumentError

CHARACTER = "\0"  # stands for any one in the pattern of a text
ANY_TEXT = f"/{CHARACTER}*/"
SPACE = r"/[ \n]{0,4}/"
# With the default fuel, a short regex of nested repeats takes 180 MB to compile.
LIMITS = LLParserLimits(initial_lexer_fuel=400_000, verbose_errors=False)

MAX_GRAMMAR_CHARACTERS = 2**21
MAX_REGEX_CHARACTERS = 2**14
MAX_SCHEMA_OBJECTS = 5_000  # llguidance recurses through them all if each refers to the next
MAX_PROPERTIES = 1_000  # of one object. It takes time that grows with their square

# The lexer sees at once that the complement of this is empty. For any text, it would search until it gave up.
_ANY_BYTES = r"(~/[^\s\S]/)"
# Forcing would allow only the tokenizer's own spelling of a fixed text, and call back into Python to find it.
_HEADER = '%llguidance {"no_forcing": true}'
_JSON_SPACE = r"[ \t]|\n[ \t]{0,40}"  # bounded, since a model that is at a loss writes white space without end
_PLACE = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n( +\d+ \| |<non-verbose/>).*", re.DOTALL)


def reason_in(error: str) -> str:
    """One of llguidance's errors, less its quotation of our grammar."""
    return " ".join(_PLACE.sub("", error).split())[:300]


class Lark:
    def __init__(self, markers: Iterable[str] = (), controls: Mapping[int, str] | None = None) -> None:
        """`controls` are those of a format's `markers` that the vocabulary has as tokens, by id."""
        self._tokens = {marker: f"<[{token}]>" for token, marker in (controls or {}).items()}
        self._spelled = [marker for marker in markers if marker not in self._tokens]
        self._split = re.compile(f"({'|'.join(map(re.escape, self._tokens))})" if self._tokens else "(?!)").split
        self._rules: dict[str, str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([_HEADER, f"start: {start}", *(f"{name}: {body}" for name, body in self._rules.items())])

    def rule(self, body: str = "", *, prefix: str = "r") -> str:
        """The name of a new rule, or with a capital `prefix` of a terminal. `define` may give its body later."""
        name = f"{prefix}{len(self._rules)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise ArgumentError(f"the schemas should make a grammar of at most {MAX_GRAMMAR_CHARACTERS} characters")

    def literal(self, text: str) -> str:
        return " ".join(self._tokens.get(part) or quoted(part) for part in self._split(text) if part)

    def text(self, ending: str = "", *, pattern: str = ANY_TEXT, without: Iterable[str] = ()) -> str:
        """Text that matches `pattern` and holds no marker and nothing of `without`, and then `ending`.

        The lexer never backs up, so an ending in ordinary tokens has to be in the same terminal as the text.
        """
        spelled, patterns = self._split(ending)[0], [pattern.replace(CHARACTER, "(?s:.)")]
        if banned := [tag for tag in (*self._spelled, *without) if tag not in self._tokens]:
            tagged = f"/(?s:.*)/ {one_of(map(quoted, banned))} {_ANY_BYTES}"
            # The second adds no text. While it matches, llguidance allows whole slices of the vocabulary unexamined.
            patterns = [f"({patterns[0]}) & ~({tagged})", pattern.replace(CHARACTER, f"[^{TAG}]")]
        terminals = (self.rule(f"({each}) {quoted(spelled) if spelled else ''}", prefix="T") for each in patterns)
        return f"{one_of(terminals)} {self.literal(ending.removeprefix(spelled))}"

    def output(self, output: Output) -> str:
        if output.schema is not None:
            return self.json(output.schema, "the schema")
        if len(output.regex or "") > MAX_REGEX_CHARACTERS:
            raise ArgumentError(f"the regex should have at most {MAX_REGEX_CHARACTERS} characters")
        body = f"/{regex_to_lark(f'(?:{output.regex})', 'dw')}/"
        if error := _error_in(f"/{regex_to_lark(output.regex or '', 'dw')}/") or _error_in(body):
            raise ArgumentError(f"the regex cannot be enforced: {error}")
        return self.rule(body, prefix="T")

    def json(self, schema: Json, subject: str, *, param: str | None = None, otherwise: Json | None = None) -> str:
        """JSON that fits `schema`. If that cannot be enforced, it fits as much of it as can be, or `otherwise`."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": otherwise is not None}
        name = self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")
        if not (error := _excess_in(schema) or _error_in(self._rules[name])):
            return name
        if otherwise is None:
            raise ArgumentError(f"{subject} cannot be enforced: {error}", param)
        del self._rules[name]
        return self.json(otherwise, subject, param=param)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _excess_in(schema: Json) -> str:
    parts: list[object] = [schema]
    objects = 0
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, dict):
            parts += part.values()
            objects += 1
            if any(
                len(names) > MAX_PROPERTIES
                for key in ("properties", "required")
                if isinstance(names := part.get(key), dict | list)
            ):
                return f"one of its objects has over {MAX_PROPERTIES} properties"
    return f"it has over {MAX_SCHEMA_OBJECTS} objects" if objects > MAX_SCHEMA_OBJECTS else ""


def _error_in(expression: str) -> str:
    return reason_in(LLMatcher.validate_grammar(f"start: {expression}", limits=LIMITS))
