"""Runs the real kernel source on the CPU, standing in for a GPU at the launch layer."""

from tests.emulator.gpu import EmulatedGpu, KernelFault

# One for the whole run, since ops key their launch plans on it.
EMULATOR = EmulatedGpu()

__all__ = ["EMULATOR", "EmulatedGpu", "KernelFault"]
