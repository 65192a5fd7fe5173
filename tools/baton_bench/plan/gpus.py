"""Common GPUs, by their makers' peak figures."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory_gib: float  # as CUDA reports it, which is less than the name says
    bandwidth_gb_per_s: float
    tflops: float  # of dense bf16 on tensor cores
    link_gb_per_s: float  # to another GPU of the host, one way: NVLink, or PCIe where there is none


GPUS: dict[str, Gpu] = {
    "h100": Gpu(79.2, 3350, 989, 450),  # SXM, as are the next four
    "h200": Gpu(139.7, 4800, 989, 450),
    "b200": Gpu(178.4, 8000, 2250, 900),
    "a100-80gb": Gpu(79.2, 2039, 312, 300),
    "a100-40gb": Gpu(39.4, 1555, 312, 300),
    "l40s": Gpu(44.4, 864, 362, 32),
    "l4": Gpu(22.0, 300, 121, 32),
}
