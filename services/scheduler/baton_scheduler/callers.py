"""Knows a tenant by its key."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b

from baton_scheduler.classes import DEFAULT_TENANT
from baton_scheduler.config.tenants import TenantEntry
from baton_scheduler.errors import Unauthenticated
from baton_scheduler.metrics.series import Count
from baton_scheduler.policy.tenants import Tenant, TenantRules
from baton_scheduler.validation import OutputLimit


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant
    cache_salt: bytes
    output_limit: OutputLimit


class Callers:
    """Keys are looked up by a hash under a secret. How long that takes says nothing about any key."""

    def __init__(self) -> None:
        self.by_name: dict[str, Caller] = {}
        self.refused = Count()
        self._secret = secrets.token_bytes(32)
        self._by_key: dict[bytes, Caller] = {}

    @property
    def need_keys(self) -> bool:
        return DEFAULT_TENANT not in self.by_name

    def apply(self, entries: Mapping[str, TenantEntry]) -> None:
        """A tenant that stays keeps what it has used of its rate limits. Open requests go on, whoever sent them."""
        self.by_name = {name: self._updated(name, entry) for name, entry in entries.items()}
        self._by_key = {self._digest(key): self.by_name[name] for name, entry in entries.items() for key in entry.keys}

    def identify(self, authorization: str | None) -> Caller:
        """Raises Unauthenticated. Where no key is needed, any is taken, as OpenAI's clients always send one."""
        if not self.need_keys:
            return self.by_name[DEFAULT_TENANT]
        key = _bearer(authorization)
        if caller := self._by_key.get(self._digest(key)):
            return caller
        self.refused.value += 1
        if key:
            raise Unauthenticated("the API key is not one that this server knows")
        raise Unauthenticated("this server needs an API key; send it as `authorization: Bearer KEY`")

    def _updated(self, name: str, entry: TenantEntry) -> Caller:
        terms = entry.terms
        rules = TenantRules(terms.weight, terms.requests_per_minute, terms.tokens_per_minute, terms.highest_priority)
        limit = OutputLimit(terms.max_output_tokens, cut=terms.excess_max_tokens == "cut")
        if old := self.by_name.get(name):
            old.tenant.set_rules(rules, time.monotonic())
            return Caller(old.tenant, old.cache_salt, limit)
        return Caller(Tenant(name, rules), _cache_salt(name, entry), limit)

    def _digest(self, key: str) -> bytes:
        return blake2b(key.encode(errors="replace"), key=self._secret).digest()


def _bearer(authorization: str | None) -> str:
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip(" \t") if scheme.lower() == "bearer" else ""


def _cache_salt(name: str, entry: TenantEntry) -> bytes:
    if entry.named:
        return name.encode()
    # Workers keep their caches when the scheduler restarts, and `key-1` may then be somebody else.
    return secrets.token_bytes(16) if entry.keys else b""
