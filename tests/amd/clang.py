"""Compiles what hiprtc would be given with a plain clang, which needs no ROCm, and reads the result."""

import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from warpsmith.jit import cache, hiprtc, signature
from warpsmith.jit.variant import read_with_headers

VERSION = 19
DIALECT = Path(__file__).with_name("hip_dialect.h")
OPTIONS = [
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", f"-include{DIALECT}"),
    *("-mllvm", "-amdgpu-internalize-symbols"),  # as hiprtc does
]


class CodeObject(NamedTuple):
    binary: bytes
    instructions: Counter  # by mnemonic, with no suffix for the encoding
    metadata: dict  # its numbers, such as "vgpr_count"

    def count(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.fullmatch(pattern, name))


def run(tool, *arguments, **options):
    program = f"{tool}-{VERSION}"
    assert shutil.which(program), f"{program} is missing: install clang-{VERSION}, lld-{VERSION} and llvm-{VERSION}"
    result = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def compile_for(variant, arch):
    text, options = hiprtc.translation_unit(variant, arch)
    headers = read_with_headers([variant.source, signature.HEADER, DIALECT], variant.include_path)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.co"

        def build():
            run("clang", *OPTIONS, *options, "-c", "-", "-o", path, input=text)
            return path.read_bytes()

        binary = cache.fetch(f"{variant.name}-{arch}", [f"clang {VERSION}", *OPTIONS, *options, *headers], build)
        path.write_bytes(binary)
        listing, notes = run("llvm-objdump", "-d", path), run("llvm-readelf", "--notes", path)
    mnemonics = re.findall(r"(?:^\t|:: )(\w+?)(?:_e32|_e64)?\b", listing, re.MULTILINE)
    numbers = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", notes, re.MULTILINE)}
    return CodeObject(binary, Counter(mnemonics), numbers)
