"""What workers say of themselves for people to see. No decision rests on it."""

import heapq
from dataclasses import dataclass, field
from typing import Any, get_args

from baton.rpc.stubs import cost_pb2, fleet_pb2
from baton_scheduler.policy.links import Links, Pair, PairState

MAX_LINKS_SHOWN = 256  # their number grows with the square of the fleet's

_STATES = get_args(PairState)


@dataclass(slots=True)
class Vitals:
    hardware: str
    versions: dict[str, str]
    waiting: int = 0
    use: fleet_pb2.DeviceUse = field(default_factory=fleet_pb2.DeviceUse)
    step_cost: cost_pb2.StepCost = field(default_factory=cost_pb2.StepCost)

    def measured(self, name: str) -> Any:
        """A field of `use`, or None if the worker cannot measure it."""
        return getattr(self.use, name) if self.use.HasField(name) else None  # type: ignore[arg-type]


def worst_links(links: Links) -> list[Pair]:
    def badness(pair: Pair) -> tuple[int, float]:
        return _STATES.index(pair.state), pair.verdict.gb_per_s if pair.verdict else 0

    return heapq.nsmallest(MAX_LINKS_SHOWN, links, key=badness)
