"""What the scheduler knows of a worker, and which workers can work together."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.core.cost import StepCost
from baton.core.request import Attempt

DEFAULT_POOL = "default"

Role = Literal["prefill", "decode"]
WorkerState = Literal["ready", "checking", "unpaired", "draining"]


class Link(NamedTuple):
    """KV moves only between workers that agree on all of these."""

    protocol: int
    weights: str
    dtype: str
    kv_format: str
    block_size: int
    transport: str


@dataclass(eq=False, slots=True)
class Worker:
    """One stay of a worker in the fleet. One that dials again has dropped its work, and is a new Worker."""

    id: str
    boot_id: str
    role: Role  # at present
    link: Link
    kv_blocks_total: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    address: str = ""
    pid: int = 0
    device: str = ""
    pool: str = DEFAULT_POOL

    # As it last reported.
    running: int = 0
    kv_blocks_held: int = 0
    cached: set[bytes] = field(default_factory=set)
    cost: StepCost | None = None
    draining: bool = False

    # The workers of the other role that it could share KV with, by what the check of their link has found.
    linked: set["Worker"] = field(default_factory=set, repr=False)
    unchecked: set["Worker"] = field(default_factory=set, repr=False)
    unreachable: set["Worker"] = field(default_factory=set, repr=False)

    # Counted when an order is given, since a report is always a little old.
    sequences: int = 0  # choices that it is to generate
    prompts: dict[Attempt, int] = field(default_factory=dict)  # tokens that it has yet to compute
    promised: dict[Attempt, int] = field(default_factory=dict)  # blocks that `kv_blocks_held` may not show yet
    placements: int = 0  # ever given

    first_role: Role = field(init=False)

    def __post_init__(self) -> None:
        self.first_role = self.role

    @property
    def capacity(self) -> int:
        """The longest sequence that it can hold, when it holds nothing else."""
        return min(self.kv_blocks_total * self.link.block_size, self.max_model_len)


def mismatch(worker: Worker, other: Worker) -> str:
    return ", ".join(
        f"{name} is {mine} on {worker.id} but {theirs} on {other.id}"
        for name, mine, theirs in zip(Link._fields, worker.link, other.link, strict=True)
        if mine != theirs
    )


def why_unpaired(workers: Collection[Worker]) -> str:
    """For a fleet in which no prefill worker can hand off to any decode worker."""
    sides = {worker.role: worker for worker in workers if not worker.draining}
    if len(sides) < 2:
        missing = " or ".join(role for role in ("prefill", "decode") if role not in sides)
        draining = any(worker.role not in sides for worker in workers)
        return f"no {missing} worker " + ("is left that is not draining" if draining else "has joined")
    return f"no prefill worker can hand KV to a decode worker: {mismatch(sides['prefill'], sides['decode'])}"
