"""A summary of each kernel's SASS, from cuobjdump."""

import re
from collections import Counter
from collections.abc import Iterator

from warpsmith.judge.profile.launches import Sass

OPTIONS = ("--dump-sass", "--dump-resource-usage")

# The first that matches an instruction's opcode and modifiers is its kind.
KINDS = {
    "tensor core": r"[HIQBDO]G?MMA|UTC\w*MMA",
    "TMA": r"UTMA(LDG|STG|REDG)|UBLK(CP|RED)",
    "cp.async": r"LDGSTS",
    "128-bit global load": r"LDG\b.*\.(128|256)",
    "narrower global load": r"LDG\b",
    "global store": r"STG\b",
    "shared load": r"LDSM?\b",
    "shared store": r"STSM?\b",
    "local memory": r"(LDL|STL)\b",
    "atomic": r"ATOM|REDG?\b",
    "barrier": r"BAR\b",
    "shuffle": r"SHFL",
    "special function": r"MUFU",
    "FP64": r"D(ADD|MUL|FMA)",
}

_REGISTERS = re.compile(r"Function (\S+):\s+REG:(\d+)")
_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)


def summaries(dump: str) -> Iterator[tuple[str, Sass]]:
    """Yields each kernel's mangled name and its summary."""
    registers = dict(_REGISTERS.findall(dump))
    for listing in dump.split("Function : ")[1:]:
        name, opcodes = listing.split(maxsplit=1)[0], Counter(_INSTRUCTION.findall(listing))
        del opcodes["NOP"]
        kinds: Counter[str] = Counter()
        for opcode, count in opcodes.items():
            if kind := next((kind for kind, pattern in KINDS.items() if re.match(pattern, opcode)), None):
                kinds[kind] += count
        ordered = {kind: kinds[kind] for kind in KINDS if kind in kinds}
        yield name, Sass(registers=int(registers.get(name, 0)), instructions=opcodes.total(), kinds=ordered)
