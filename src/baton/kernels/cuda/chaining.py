"""Lets a kernel be launched while the one before it still runs (programmatic dependent launch, Hopper and later).

A one-token step is some 300 kernels, half of them no longer than the gap between two launches. A kernel that is
`@chained` must call `await_predecessor` before it touches memory.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _can_chain() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9)


chained = triton.heuristics({"launch_pdl": lambda _: _can_chain()})


@triton.jit
def await_predecessor() -> None:
    if _can_chain():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
