"""The CPU kernel set, in Numba. See docs/cpu.md."""

from baton.kernels.cpu.kernel_set import CpuKernels

__all__ = ["CpuKernels"]
