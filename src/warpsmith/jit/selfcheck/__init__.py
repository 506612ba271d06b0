"""The self-check: on a GPU that is not `verified`, kernels are compared with the reference before their first use.

An op starts with these lines, and has its trial in the `trial.py` beside it:

    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, ...)

The trial calls the op again on random inputs, so it launches the very kernels that the real call will.
"""

from warpsmith.jit.selfcheck.checker import Key, Trial, against_reference, passing, recording, trial_size
from warpsmith.jit.selfcheck.compare import BF16, ROUNDING, Comparison, Inputs, repeated, require_signal, some_rows
from warpsmith.jit.selfcheck.verdicts import Verdict, remembered_failures

__all__ = [
    "BF16",
    "ROUNDING",
    "Comparison",
    "Inputs",
    "Key",
    "Trial",
    "Verdict",
    "against_reference",
    "passing",
    "recording",
    "remembered_failures",
    "repeated",
    "require_signal",
    "some_rows",
    "trial_size",
]
