"""Which of a model's pools a request goes to."""

import math
from collections.abc import Collection, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from baton_scheduler.policy.workers import DEFAULT_POOL


class Rule(NamedTuple):
    weights: Mapping[str, float]  # of pools; each above 0
    tenants: frozenset[str] | None  # None: all
    prompt_tokens: range
    output_tokens: range
    fall_back: bool  # to the rules after it, while none of its pools has workers

    def covers(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


class Traits(NamedTuple):
    tenant: str
    prompt_tokens: int
    max_tokens: int
    conversation: bytes  # the same in all its turns


def choose_pool(rules: Sequence[Rule], traits: Traits, staffed: Collection[str]) -> str:
    """A pool that is not `staffed` means that the request cannot be served now."""
    for rule in rules:
        fits = traits.prompt_tokens in rule.prompt_tokens and traits.max_tokens in rule.output_tokens
        if fits and rule.covers(traits.tenant):
            pools = [pool for pool in rule.weights if pool in staffed]
            if pools or not rule.fall_back:
                return min(pools or rule.weights, key=lambda pool: _draw(traits, pool) / rule.weights[pool])
    return DEFAULT_POOL


def pools_open_to(rules: Sequence[Rule], tenant: str | None) -> set[str]:
    """All that `choose_pool` may give the tenant, or any tenant."""
    return {DEFAULT_POOL}.union(*(rule.weights for rule in rules if tenant is None or rule.covers(tenant)))


def _draw(traits: Traits, pool: str) -> float:
    """Exponentially distributed, so the least draw over weight falls to each pool in proportion to its weight.

    This is rendezvous hashing. When one weight rises, conversations move only to that pool, and no more than must.
    """
    digest = blake2b(f"{pool} {traits.tenant} ".encode() + traits.conversation, digest_size=6).digest()
    return -math.log((int.from_bytes(digest) + 1) / 2**48)
