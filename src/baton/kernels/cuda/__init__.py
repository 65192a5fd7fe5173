"""The kernel set for NVIDIA GPUs, in Triton."""

from baton.kernels.cuda.kernel_set import CudaKernels

__all__ = ["CudaKernels"]
