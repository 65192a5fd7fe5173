"""The state machine of a request. Each choice is waiting, in exactly one placement, or ended."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.core.request import Attempt, Record
from baton_scheduler.policy.need import Need, uncached_tokens
from baton_scheduler.policy.placement import Site
from baton_scheduler.policy.room import blocks_to_start
from baton_scheduler.policy.workers import Stream, Worker


class Begun(NamedTuple):
    """A choice of a resumed request. At least one of its choices has not ended."""

    choice: int
    ids: Sequence[int]
    ended: bool


@dataclass(eq=False, slots=True)
class Placement:
    """One attempt, and its share in the counts of its workers."""

    attempt: Attempt
    prefill: Worker
    decode: Worker
    choices: set[int]  # that still run here
    prefilled: bool = False
    decoding: bool = False  # the decode worker has the prompt's KV, and no longer depends on the prefill worker

    @property
    def over(self) -> bool:
        # The two workers' reports race, and usage and route need the prefill worker's, which is on its way.
        return not self.choices and (self.prefilled or not self.decoding)

    def note_prefilled(self) -> None:
        self.prefilled = True
        self.prefill.end_prompt(self.attempt)
        if self.prefill is self.decode:
            self.note_decoding()

    def note_decoding(self) -> None:
        self.decoding = True
        self.prefill.end_prompt(self.attempt)
        self.decode.promised.pop(self.attempt, None)


class Progress:
    def __init__(self, record: Record, block_size: int, begun: Collection[Begun] = ()) -> None:
        self.record = record  # as it arrived
        self.emitted: list[list[int]] = [[] for _ in record.choices]
        for each in begun:
            self.emitted[each.choice] += each.ids
        self.waiting = set(record.choices) - {each.choice for each in begun if each.ended}
        # What a request brings with it is prompt work, whoever generated it. A choice that has begun is placed alone,
        # with the whole prompt, and the others together.
        self._resumed_tokens = sum(map(len, self.emitted))
        alone = sum(bool(self.emitted[choice]) for choice in self.waiting)
        self.prompt_tokens = min(alone + 1, len(self.waiting)) * len(record.prompt_ids) + self._resumed_tokens
        self.most_output = sum(record.max_tokens - len(self.emitted[choice]) for choice in self.waiting)
        self.placements: dict[int, Placement] = {}  # by attempt number
        self.attempts = 0
        self._block_size = block_size

    @property
    def over(self) -> bool:
        return not self.waiting and not self.placements

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.emitted)) - self._resumed_tokens

    def next_need(self) -> Need:
        choices = self._next_choices()
        emitted = len(self.emitted[choices[0]])
        return Need(
            known_tokens=len(self.record.prompt_ids) + emitted,
            tokens_left=self.record.max_tokens - emitted,
            choices=len(choices),
            block_hashes=self.record.block_hashes,
            block_size=self._block_size,
        )

    def place(self, need: Need, site: Site) -> Record:
        """Takes the choices of `next_need` out of waiting, as many as the site holds, under a new attempt number."""
        choices = self._next_choices()[: site.choices]
        self.waiting.difference_update(choices)
        self.attempts += 1
        attempt = Attempt(self.record.attempt.request_id, self.attempts)
        self.placements[attempt.number] = Placement(attempt, site.prefill, site.decode, set(choices))
        tokens = uncached_tokens(site.prefill, need)
        site.prefill.add_prompt(attempt, need.known_tokens - tokens, tokens)
        site.decode.promised[attempt] = blocks_to_start(site.decode, need, len(choices))
        for choice in choices:
            site.decode.add_stream(attempt, choice, self._stream(choice, need, site))
        for worker in {site.prefill, site.decode}:
            worker.placements += 1
        return replace(
            self.record,
            attempt=attempt,
            choices=tuple(choices),
            emitted_ids=tuple(self.emitted[choices[0]]),
            block_hashes=self.record.block_hashes if site.decode.link.block_size == self._block_size else (),
        )

    def end(self, placement: Placement, choices: Collection[int]) -> None:
        """Takes running choices out of a placement, and forgets the placement once it is over."""
        for choice in choices:
            placement.decode.end_stream(placement.attempt, choice)
        placement.choices.difference_update(choices)
        if placement.over:
            placement.prefill.end_prompt(placement.attempt)
            placement.decode.promised.pop(placement.attempt, None)
            del self.placements[placement.attempt.number]

    def _stream(self, choice: int, need: Need, site: Site) -> Stream:
        emitted = self.emitted[choice]
        return Stream(
            emitted=emitted,
            expected_tokens=len(emitted) + site.expected_tokens,
            max_tokens=self.record.max_tokens,
            context_tokens=need.known_tokens + site.expected_tokens // 2,
            own_prompt_tokens=max(uncached_tokens(site.decode, need) - len(emitted), 0) // site.choices,
            most_growth_tokens=need.tokens_left + site.decode.link.block_size,
        )

    def _next_choices(self) -> list[int]:
        """Choices can share a record only until they emit. Those that have emitted go first: a client is reading."""
        waiting = sorted(self.waiting)
        return [choice for choice in waiting if self.emitted[choice]][:1] or waiting
