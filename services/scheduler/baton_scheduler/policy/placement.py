"""Chooses the workers for a record, or says what it has to wait for."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from baton_scheduler.policy.workers import Worker

# Costs are counted in prompt tokens to compute.
SEQUENCE_COST = 128  # of each sequence that a worker already generates
COPY_COST = 1 / 8  # of a token whose KV is copied

# A worker shares its steps between prompts, so a prompt need not wait for one this many times as long.
MUCH_LONGER = 4

Kind = Literal["hand_off", "colocate", "one_token", "no_prefill_worker", "no_link"]

_REASONS: dict[Kind, str] = {
    "hand_off": "split: the prompt is handed to a decode worker",
    "colocate": "colocate: every worker is a replica",
    "one_token": "split: one token needs no decode worker",
    "no_prefill_worker": "split: no prefill worker can hold the prompt",
    "no_link": "split: the decode worker's links to the prefill workers have failed their check",
}


@dataclass(frozen=True, slots=True)
class Need:
    """What a record asks of the workers."""

    known_tokens: int  # of the prompt, and emitted
    tokens_left: int  # of each choice
    choices: int
    block_hashes: tuple[bytes, ...]
    block_size: int  # for which the hashes were made


class Site(NamedTuple):
    """`prefill` is `decode` where nothing is handed off."""

    prefill: Worker
    decode: Worker
    choices: int  # how many of them these workers can take in one record
    reason: str  # for people
    kind: Kind  # the same as a label


class Wait(Enum):
    FOR_PREFILL = auto()  # a much shorter prompt may pass it
    FOR_ROOM = auto()  # nothing may pass it, or small requests would starve a large one
    FOREVER = auto()  # no worker could hold it


def choose(need: Need, workers: Collection[Worker], *, split: bool) -> Site | Wait:
    longest = need.known_tokens + need.tokens_left
    decoders = [w for w in workers if (w.role == "decode" or not split) and w.capacity >= longest]
    if not decoders:
        return Wait.FOREVER
    if not split:
        return _alone(need, decoders, "colocate")
    links = {worker.link for worker in decoders}
    prefillers = [w for w in workers if w.role == "prefill" and w.link in links]
    prefillers = [w for w in prefillers if w.capacity > need.known_tokens and w.max_model_len >= longest]
    if not prefillers:
        return _alone(need, decoders, "no_prefill_worker")
    if need.tokens_left == 1:
        return _alone(need, prefillers, "one_token")

    split_site = _handed_off(need, prefillers, decoders)
    # A decode worker that no hand-off can reach is still a replica, and takes its share of the load.
    cut_off = [w for w in decoders if w.unreachable and _out_of_reach(w, prefillers)]
    lone_site = _alone(need, cut_off, "no_link")
    if not isinstance(lone_site, Site):
        return lone_site if split_site is Wait.FOR_ROOM else split_site
    if isinstance(split_site, Site) and split_site.decode.sequences <= lone_site.decode.sequences:
        return split_site
    return lone_site


def uncached_tokens(worker: Worker, need: Need) -> int:
    if worker.link.block_size != need.block_size:
        return need.known_tokens
    # A name covers all blocks before it, and caches evict from the end of a prefix, so hits come before misses.
    blocks = bisect_left(need.block_hashes, True, key=lambda name: name not in worker.cached)
    # The last token is always computed, and so is the rest of its block.
    return need.known_tokens - min(blocks, (need.known_tokens - 1) // need.block_size) * need.block_size


def blocks_to_start(worker: Worker, need: Need, choices: int) -> int:
    """The choices share the full blocks, and each has one more to write to."""
    return need.known_tokens // worker.link.block_size + choices


def _handed_off(need: Need, prefillers: list[Worker], decoders: list[Worker]) -> Site | Wait:
    roomy = [worker for worker in decoders if _has_room(worker, need)]
    prefillers = [worker for worker in prefillers if not worker.linked.isdisjoint(roomy)]
    if not prefillers:
        return Wait.FOR_ROOM  # or for the check of a link
    prefill = min(prefillers, key=lambda w: (_prefill_cost(w, need), w.placements))
    if not _takes_prompt(prefill, need):
        return Wait.FOR_PREFILL
    decode = min(
        (worker for worker in roomy if worker in prefill.linked),
        key=lambda w: (SEQUENCE_COST * w.sequences + COPY_COST * uncached_tokens(w, need), w.placements),
    )
    choices = min(_most_choices(prefill, need), _most_choices(decode, need))
    return Site(prefill, decode, choices, _REASONS["hand_off"] + _hit(prefill, need), "hand_off")


def _alone(need: Need, workers: list[Worker], kind: Kind) -> Site | Wait:
    roomy = [worker for worker in workers if _has_room(worker, need)]
    if not roomy:
        return Wait.FOR_ROOM
    worker = min(roomy, key=lambda w: (_prefill_cost(w, need), w.placements))
    if not _takes_prompt(worker, need):
        return Wait.FOR_PREFILL
    return Site(worker, worker, _most_choices(worker, need), _REASONS[kind] + _hit(worker, need), kind)


def _out_of_reach(decode: Worker, prefillers: list[Worker]) -> bool:
    return decode.linked.isdisjoint(prefillers) and decode.unchecked.isdisjoint(prefillers)


def _prefill_cost(worker: Worker, need: Need) -> int:
    return sum(worker.prompts.values()) + uncached_tokens(worker, need) + SEQUENCE_COST * worker.sequences


def _takes_prompt(worker: Worker, need: Need) -> bool:
    step = worker.max_num_batched_tokens
    comparable = max(step, MUCH_LONGER * uncached_tokens(worker, need))
    return sum(tokens for tokens in worker.prompts.values() if tokens <= comparable) < step


def _most_choices(worker: Worker, need: Need) -> int:
    spare_blocks = worker.kv_blocks_total - blocks_to_start(worker, need, 0)
    return min(need.choices, worker.max_num_seqs, worker.max_num_batched_tokens, spare_blocks)


def _has_room(worker: Worker, need: Need) -> bool:
    if worker.sequences == 0:  # whatever it still reports as held is on its way to being freed
        return True
    choices = _most_choices(worker, need)
    blocks = worker.kv_blocks_held + sum(worker.promised.values()) + blocks_to_start(worker, need, choices)
    return worker.sequences + choices <= worker.max_num_seqs and blocks <= worker.kv_blocks_total


def _hit(worker: Worker, need: Need) -> str:
    cached = need.known_tokens - uncached_tokens(worker, need)
    return f"; {worker.id} has its first {cached} tokens cached" if cached else ""
