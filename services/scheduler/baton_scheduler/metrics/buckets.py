"""The bounds of the histograms. Those of times include all of vLLM's, so that a rule on one of its buckets holds."""

_MILLISECONDS = (0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.025, 0.035, 0.05)

STEP_S = (*_MILLISECONDS, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
    *(1, 1.5, 2, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
REQUEST_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8),
    *(1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
)
STEP_TOKENS = tuple(2**power for power in range(15))
STEP_SEQUENCES = (0, *STEP_TOKENS[:9])


def lengths(longest: int) -> list[int]:
    """1, 2, 5, 10, 20 and so on."""
    bounds = (digit * 10**power for power in range(len(str(longest))) for digit in (1, 2, 5))
    return [bound for bound in bounds if bound <= longest]
