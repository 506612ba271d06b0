"""Emulators that are not verified, and whose compiler may plant a fault in a kernel."""

import dataclasses
import os
import shutil
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from tests.emulator import EmulatedGpu
from warpsmith.jit.devices import standing_in

CPU = torch.device("cpu")


class Fault(NamedTuple):
    kernel: str
    right: str  # a piece of its source
    wrong: str
    everywhere: bool = False  # if not, the kernel is sound on any lesser card


class UnverifiedGpu(EmulatedGpu):
    verified = False

    def __init__(self, scratch, kernel_cache, fault, **kind):
        super().__init__(**kind)
        self.scratch, self.kernel_cache, self.fault = scratch, kernel_cache, fault

    def _load(self, variant):
        fault = self.fault
        if fault and fault.kernel == variant.name and (fault.everywhere or not self.restricted):
            folder = shutil.copytree(variant.source.parent, self.scratch / variant.name, dirs_exist_ok=True)
            text, source = variant.source.read_text(), folder / variant.source.name
            assert fault.right in text
            source.write_text(text.replace(fault.right, fault.wrong))
            variant = dataclasses.replace(variant, source=source)
        with mock.patch.dict(os.environ, WARPSMITH_CACHE=self.kernel_cache):
            return super()._load(variant)


@contextmanager
def card(scratch, kernel_cache, fault=None, **kind):
    gpu = UnverifiedGpu(scratch, kernel_cache, fault, **kind)
    with standing_in(gpu, CPU):
        yield gpu
