"""Runs the real kernel source on the CPU, standing in for a GPU at the launch layer."""

from tests.emulator.gpu import EmulatedGpu, KernelFault

# One of each for the whole run, since ops key their launch plans on them.
EMULATOR = EmulatedGpu()
AMD_EMULATOR = EmulatedGpu(has_tensor_cores=False)
HOPPER_EMULATOR = EmulatedGpu(hopper=True)

__all__ = ["AMD_EMULATOR", "EMULATOR", "HOPPER_EMULATOR", "EmulatedGpu", "KernelFault"]
