"""Kernels of a few lines, written in the tests that run them."""

import textwrap


def write_kernel(folder, parameters, body, header="device.cuh"):
    """The body starts on line 4."""
    source = folder / "snippet.cu"
    head = f'#include "{header}"\nusing namespace ws;\nextern "C" __global__ void snippet({parameters}) {{\n'
    source.write_text(f"{head}{textwrap.dedent(body).strip()}\n}}\n")
    return source
