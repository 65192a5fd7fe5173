"""Skips the steps in which nothing happens but that every running sequence gets one more token."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from baton.core.batcher import Batcher
from baton.core.cost import Shape
from baton.core.request import Attempt
from baton.core.roster import Roster

TOKEN_ID = 0  # what every draw samples


class Streamed(NamedTuple):
    """A choice has got a token from each of some steps."""

    attempt: Attempt
    choice: int
    position: int  # of the first


class Coast:
    """Does to a roster what `steps` steps would. Blocks are taken step by step, since placement watches them."""

    def __init__(self, roster: Roster, batcher: Batcher, block_size: int, steps: int) -> None:
        self._roster, self._pool, self._block_size = roster, batcher.pool, block_size
        running = roster.running
        self.first_shape = Shape(len(running), 0, sum(len(sequence.token_ids) for sequence in running))
        # In which step each sequence next needs a block. They take turns, as each needs one every `block_size` steps.
        needs = [(len(sequence.blocks) * block_size - sequence.planned, i) for i, sequence in enumerate(running)]
        self._needs = deque(sorted(needs))
        rounds, rest = divmod(self._pool.available, len(running))
        self.steps = min(steps, rounds * block_size + self._needs[rest][0])  # the next would preempt
        self._done = 0

    @property
    def next_block_step(self) -> int:
        return self._needs[0][0]

    def take_blocks(self, steps: int) -> None:
        """Those that the first `steps` steps need."""
        while self._needs[0][0] < steps:
            step, index = self._needs.popleft()
            self._roster.running[index].blocks.append(self._pool.allocate())
            self._needs.append((step + self._block_size, index))

    def advance(self, steps: int) -> list[Streamed]:
        """Completes the first `steps` steps."""
        self.take_blocks(steps)
        token_ids, self._done = [TOKEN_ID] * (steps - self._done), steps
        streamed = []
        for sequence in self._roster.running:
            position = len(sequence.token_ids) - len(sequence.record.prompt_ids)
            streamed.append(Streamed(sequence.record.attempt, sequence.choices[0], position))
            sequence.token_ids += token_ids
            sequence.computed = sequence.planned = len(sequence.token_ids) - 1
            if sequence.computed // self._block_size > sequence.indexed_blocks:
                self._roster.index(sequence)
        return streamed


class CoastingBatcher(Batcher):
    def coast(self, most_steps: int, last_tokens: Mapping[str, int]) -> Coast | None:
        """In place of `plan`, between steps. It stops short of any request's last token, or that in `last_tokens`."""
        roster, limits = self._roster, self._limits
        seats = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        if roster.waiting or self.has_events or not 0 < len(roster.running) <= seats:
            return None
        steps = most_steps
        for sequence in roster.running:
            record = sequence.record
            emitted = len(sequence.token_ids) - len(record.prompt_ids)
            left = last_tokens.get(record.attempt.request_id, record.max_tokens) - emitted - 1
            if left < steps:
                steps = left
            if steps < 1 or not sequence.prefilled or sequence.shares_last_block:
                return None
        coast = Coast(roster, self, limits.block_size, steps)
        return coast if coast.steps else None
