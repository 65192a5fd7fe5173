"""Where a record runs and why, or what it waits for."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from baton_scheduler.policy.need import Need, uncached_tokens
from baton_scheduler.policy.room import most_choices
from baton_scheduler.policy.workers import Worker

# A worker shares its steps between prompts, so a prompt need not wait for one this many times as long.
MUCH_LONGER = 4

Mode = Literal["auto", "split", "colocate"]

Kind = Literal[
    "hand_off",
    "colocate",
    "one_token",
    "no_prefill_worker",
    "no_link",
    "cached",
    "slack",
    "few_tokens",
    "idle_prefill_worker",
    "decoders_full",
    "no_decode_worker",
    "slow_link",
    "isolated",
]

_REASONS: dict[Kind, str] = {
    "hand_off": "the prompt is handed to a decode worker",
    "colocate": "every worker is a replica",
    "one_token": "one token needs no decode worker",
    "no_prefill_worker": "no prefill worker can hold the prompt",
    "no_link": "the links between this worker and those of the other role have failed their check, or await it",
    "cached": "the decode worker has most of the prompt, and computes the rest",
    "slack": "the decode worker computes the prompt in its steps' spare time, sooner than a prefill worker would",
    "few_tokens": "so few tokens are not worth a hand-off",
    "idle_prefill_worker": "the prefill worker has time to generate, and is faster than the decode workers",
    "decoders_full": "the decode workers are full, so the prefill worker generates",
    "no_decode_worker": "no decode worker can hold the request, so the prefill worker generates",
    "slow_link": "the link is too slow for this prompt, so the prefill worker generates",
    "isolated": "its attempts keep failing, so it has a worker to itself",
}


class Site(NamedTuple):
    """`prefill` is `decode` where nothing is handed off."""

    prefill: Worker
    decode: Worker
    choices: int  # how many of them these workers can take in one record
    reason: str  # for people
    kind: Kind  # the same as a label
    expected_tokens: int  # of each choice


class Wait(Enum):
    FOR_PREFILL = auto()  # a much shorter prompt may pass it
    FOR_ROOM = auto()  # nothing may pass it, or small requests would starve a large one
    FOREVER = auto()  # no worker could hold it


def site_of(need: Need, prefill: Worker, decode: Worker, mode: Mode, kind: Kind) -> Site:
    reason = f"{mode}: {_REASONS[kind]}"
    if cached := need.known_tokens - uncached_tokens(prefill, need):
        reason += f"; {prefill.id} has its first {cached} tokens cached"
    choices = min(most_choices(prefill, need), most_choices(decode, need))
    return Site(prefill, decode, choices, reason, kind, need.expected_tokens)
