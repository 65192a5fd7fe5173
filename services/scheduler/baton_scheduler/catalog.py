"""The served models and their pools, and the pool that each worker belongs to."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from baton.rpc.stubs import fleet_pb2
from baton_scheduler.config.models import ModelEntry
from baton_scheduler.coordinator import Coordinator
from baton_scheduler.errors import UnknownModel
from baton_scheduler.metrics.fleet import PoolName
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.progress import Progress
from baton_scheduler.policy.routing import Rule, Traits, choose_pool, pools_open_to
from baton_scheduler.policy.workers import DEFAULT_POOL, Worker
from baton_scheduler.validation import ServedModel
from baton_scheduler.vitals import Vitals

log = structlog.get_logger()


class NoPool(Exception):
    """Why a worker cannot join."""


@dataclass(eq=False)
class Pool:
    """Workers with a queue of their own. KV never leaves a pool, and a request only if no worker is left for it."""

    name: PoolName
    model: ServedModel
    coordinator: Coordinator
    removed: bool = False  # from the config: it finishes its requests, and is forgotten with its last worker
    vitals: dict[Worker, Vitals] = field(default_factory=dict)

    @property
    def dispatcher(self) -> Dispatcher:
        return self.coordinator.dispatcher

    @property
    def weights(self) -> str:
        """If the scheduler has only the tokenizer, the first worker decides. Empty until then."""
        return self.model.identity or next((worker.link.weights for worker in self.dispatcher.workers), "")

    def can_go_on_with(self, request: Progress, prepared_for: ServedModel, *, even_if_begun: bool) -> bool:
        """Other weights must have been given the same record."""
        same_weights = _weights_of(self.model) == _weights_of(prepared_for)
        same_record = self.model.text_identity == prepared_for.text_identity
        fits = self.dispatcher.fleet.can_hold(request.next_need())
        may_change = same_record and (even_if_begun or not any(request.emitted))
        return fits and bool(self.dispatcher.usable) and (same_weights or may_change)

    def state_of(self, worker: Worker) -> str:
        return "unused" if self.removed and not worker.draining else self.dispatcher.state_of(worker)


class Offer(NamedTuple):
    """A model as clients know it."""

    pools: Mapping[str, Pool]
    rules: tuple[Rule, ...]

    @property
    def model(self) -> ServedModel:
        return self.pools[DEFAULT_POOL].model

    @property
    def serving(self) -> bool:
        return any(self.pools[name].dispatcher.serving for name in pools_open_to(self.rules, None))


class Catalog:
    def __init__(self, make_coordinator: Callable[[PoolName], Coordinator]) -> None:
        self.offers: dict[str, Offer] = {}  # that of --model first
        self.pools: list[Pool] = []  # removed ones too
        self._make_coordinator = make_coordinator

    def apply(self, models: Mapping[str, ModelEntry]) -> None:
        self.offers = {
            name: Offer({pool: self._pool(pool, served) for pool, served in entry.pools.items()}, entry.rules)
            for name, entry in models.items()
        }
        offered = set(self._offered())
        for pool in self.pools:
            if pool not in offered and not pool.removed and (workers := len(pool.dispatcher.workers)):
                log.warning("pool removed; its workers get no new requests", **pool.name._asdict(), workers=workers)
            pool.removed = pool not in offered
        self.reroute()

    def reroute(self) -> None:
        """To be called whenever a worker has joined, begun to drain or left."""
        for pool in self.pools:
            pool.coordinator.pass_on_stranded()
        self.pools = [p for p in self.pools if not p.removed or p.dispatcher.workers or p.dispatcher.queued]

    def offer(self, name: str | None) -> Offer:
        """No name means the model of --model. Raises UnknownModel."""
        if offer := self.offers.get(name or next(iter(self.offers))):
            return offer
        served = ", ".join(map(repr, self.offers))
        raise UnknownModel(f"model is {(name or '')[:100]!r}, but this server has only {served}")

    def fall_back(self, request: Progress, prepared_for: ServedModel, traits: Traits, last_chance: bool) -> Pool | None:
        """Where the rules send a request now, among the pools that can go on with it.

        Other weights end an answer only if its own are not to come back: the wait is over, or the rules have moved on.
        """
        if not (offer := self.offers.get(prepared_for.name)):
            return None
        first_choice = offer.pools[choose_pool(offer.rules, traits, offer.pools)]
        replaced = last_chance or _weights_of(first_choice.model) != _weights_of(prepared_for)
        able = {n: p for n, p in offer.pools.items() if p.can_go_on_with(request, prepared_for, even_if_begun=replaced)}
        return able.get(choose_pool(offer.rules, traits, able))

    @property
    def longest_context(self) -> int:
        return max(offer.model.max_model_len for offer in self.offers.values())

    def pool_of(self, hello: fleet_pb2.Hello) -> Pool:
        """Weights decide, as a checkpoint may lie under another path on each machine. Raises NoPool."""
        name, weights = hello.pool or DEFAULT_POOL, hello.fingerprint.weights
        pools = [pool for pool in self._offered() if pool.name.pool == name]
        if not pools:
            known = ", ".join(dict.fromkeys(pool.name.pool for pool in self._offered()))
            raise NoPool(f"--pool is {name[:100]!r}, but the scheduler has only {known}; add it to its --config first")
        named = [pool for pool in pools if pool.model.source == hello.model] or (pools if len(pools) == 1 else [])
        for pool in (*named, *pools):
            if pool.weights == weights or (pool in named and not pool.weights):
                return pool
        theirs = " and ".join(
            f"{pool.weights or 'unknown'} in the {'fleet' if name == DEFAULT_POOL else f'pool {name}'},"
            f" which serves {pool.model.name}"
            for pool in named or pools
        )
        raise NoPool(
            f"weights is {weights} on the worker but {theirs}; give both the same --model, --revision and --load-format"
        )

    def _offered(self) -> Iterator[Pool]:
        return (pool for offer in self.offers.values() for pool in offer.pools.values())

    def _pool(self, pool_name: str, model: ServedModel) -> Pool:
        """A pool keeps its workers for as long as it runs the same weights, even through a removal."""
        name = PoolName(model.name, pool_name)
        for pool in self.pools:
            if pool.name == name and _weights_of(pool.model) == _weights_of(model):
                pool.model = model
                return pool
        self.pools.append(Pool(name, model, self._make_coordinator(name)))
        return self.pools[-1]


def _weights_of(model: ServedModel) -> str:
    return model.identity or model.source
