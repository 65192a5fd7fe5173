"""From what a front was asked to a request that is ready for the queue of its pool. All of it raises RequestError."""

import asyncio
import itertools
import json
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

from baton.core.hashing import block_hashes
from baton.core.request import Attempt, Rank, Record
from baton_scheduler.asked import Asked, AskedInput
from baton_scheduler.callers import Caller
from baton_scheduler.catalog import Catalog, Offer, Pool
from baton_scheduler.coordinator import Coordinator, FallBack
from baton_scheduler.errors import InvalidRequest, NoWorker, Overloaded, ShuttingDown
from baton_scheduler.journal import Journal
from baton_scheduler.policy.progress import Progress
from baton_scheduler.policy.routing import Traits, choose_pool, pools_open_to
from baton_scheduler.policy.workers import DEFAULT_POOL
from baton_scheduler.reply import Reply
from baton_scheduler.structure.trials import Trials
from baton_scheduler.validation import ServedModel, ValidRequest, tokenize, validate

MAX_PREPARING = 8192  # requests that wait to be tokenised, or for their grammar's trial

SESSION_HEADER = "x-session-id"

T = TypeVar("T")


class Origin(NamedTuple):
    """What a call says besides its request."""

    caller: Caller
    session: str | None
    deadline_s: float | None = None  # on the monotonic clock


class Prepared(NamedTuple):
    """A valid request that is not yet in the queue."""

    request: ValidRequest
    origin: Origin
    traits: Traits
    pool: Pool
    model: ServedModel  # which a reload may replace in the pool
    arrival: int
    block_size: int
    block_hashes: list[bytes]


class _Room(NamedTuple):
    """What a thread needs to know of a pool that has workers, or waits for the successor of its last."""

    capacity: int
    block_size: int
    staffed: bool


class Intake:
    def __init__(self, catalog: Catalog, text_threads: Executor) -> None:
        self.catalog = catalog
        self._text_threads = text_threads
        self._trials: dict[int, Trials] = {}  # by the size of the vocabulary, which is all that they know of a model
        self._arrivals = itertools.count()
        self._preparing = 0
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for trials in self._trials.values():
            trials.close()

    async def tokenize(self, asked: AskedInput) -> list[int]:
        model = self.catalog.offer(asked.model).model
        return await self._off_loop(self._text_threads, lambda: list(tokenize(asked, model)))

    async def prepare(self, call: Sequence[Asked], origin: Origin, journal: Journal) -> list[Prepared]:
        """Finds what is wrong with any prompt of a call, and whether all may wait, before work begins on one.

        An InvalidRequest says in `prompt_index` which prompt it is about.
        """
        offer = self.catalog.offer(call[0].input.model)
        journal.account.model = offer.model.name
        if len(call) > (most := offer.pools[DEFAULT_POOL].dispatcher.max_queued):
            raise InvalidRequest("prompt", f"has {len(call)} prompts, but --max-queued-requests allows {most}")
        journal.accept(call)
        _refuse_early(offer, call, origin, journal)
        prepared = []
        for index, asked in enumerate(call):
            try:
                prepared.append(await self._prepare(asked, offer, origin))
            except InvalidRequest as error:
                error.prompt_index = index
                raise
        if len(call) > 1:  # others may have come meanwhile
            origin.caller.tenant.check(time.monotonic(), len(call))
            for pool, count in Counter(each.pool for each in prepared).items():
                _check_queue(pool, call[0], origin, count)
        return prepared

    def admit(self, prepared: Prepared, journal: Journal) -> AbstractContextManager[Reply]:
        """Queues a request, or refuses it on entry. Leaving the block stops whatever work is left."""
        request, origin, _, pool, model, arrival, block_size, hashes = prepared
        journal.validated(request, *pool.name)
        if self._closed:
            raise ShuttingDown("the scheduler is shutting down")
        journal.system_fingerprint = model.system_fingerprint
        if len(journal.account.finishes) == request.n:
            return nullcontext(_conclude(request, origin, journal))
        if len(self.catalog.pools) > 1 and not pool.dispatcher.largest:
            raise NoWorker(f"in the pool {pool.name.pool} of {model.name}, {pool.dispatcher.fleet.why_no_worker()}")
        record = Record(
            attempt=Attempt(journal.request_id, 0),
            rank=Rank(request.priority, arrival),
            prompt_ids=request.prompt_ids,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            stop_token_ids=request.stop_token_ids,
            choices=tuple(range(request.n)),
            cache_salt=origin.caller.cache_salt,
            block_hashes=tuple(hashes),
            grammar=request.grammar.text if request.grammar else "",
        )
        tenant, fall_back = origin.caller.tenant, self._fall_back_of(prepared, journal)
        return pool.coordinator.admit(record, block_size, model, journal, tenant, origin.deadline_s, fall_back)

    def _fall_back_of(self, prepared: Prepared, journal: Journal) -> FallBack:
        model = prepared.model

        def fall_back(request: Progress, last_chance: bool) -> Coordinator | None:
            nonlocal model
            if not (pool := self.catalog.fall_back(request, model, prepared.traits, last_chance)):
                return None
            model = pool.model
            journal.system_fingerprint = model.system_fingerprint
            return pool.coordinator

        return fall_back

    async def _prepare(self, asked: Asked, offer: Offer, origin: Origin) -> Prepared:
        arrival = next(self._arrivals)
        rooms = {
            name: _Room(largest.capacity, largest.link.block_size, bool(pool.dispatcher.usable))
            for name, pool in offer.pools.items()
            if (largest := pool.dispatcher.largest)
        }
        prepared = await self._off_loop(self._text_threads, lambda: _read(asked, origin, offer, rooms, arrival))
        if (grammar := prepared.request.grammar) and not self._closed:
            size = prepared.model.vocab_size
            trials = self._trials.get(size) or self._trials.setdefault(size, Trials(size))
            if not trials.has_passed(grammar):
                await self._off_loop(trials.threads, lambda: trials.check(grammar))
        return prepared

    async def _off_loop(self, threads: Executor, work: Callable[[], T]) -> T:
        if self._preparing >= MAX_PREPARING:
            raise Overloaded(f"{self._preparing} requests are waiting to be read; try again later")
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._preparing -= 1


def _conclude(request: ValidRequest, origin: Origin, journal: Journal) -> Reply:
    """A request that is resumed after its last token needs no worker."""
    origin.caller.tenant.spend(time.monotonic(), requests=1, tokens=len(request.prompt_ids) + request.resumed_tokens)
    journal.queued()
    reply = Reply(0)
    reply.resume(request.resumed)
    reply.end(None)
    return reply


def _refuse_early(offer: Offer, call: Sequence[Asked], origin: Origin, journal: Journal) -> None:
    """Before anything is tokenised, if no pool that the call could go to would take it."""
    tenant = origin.caller.tenant
    tenant.check(time.monotonic(), len(call))
    pools = [offer.pools[name] for name in sorted(pools_open_to(offer.rules, tenant.name))]
    staffed = [pool for pool in pools if pool.dispatcher.largest]
    for tried, pool in enumerate(staffed, 1):
        try:
            _check_queue(pool, call[0], origin, len(call) if len(staffed) == 1 else 1)
        except Overloaded:
            if tried == len(staffed):
                journal.route.pool = pool.name.pool
                raise
        else:
            return


def _check_queue(pool: Pool, asked: Asked, origin: Origin, count: int) -> None:
    tenant, priority = origin.caller.tenant, asked.priority or 0
    now_s = time.monotonic()
    pool.dispatcher.check_queue(now_s, tenant=tenant, priority=priority, deadline_s=origin.deadline_s, count=count)


def _read(asked: Asked, origin: Origin, offer: Offer, rooms: Mapping[str, _Room], arrival: int) -> Prepared:
    """Validates, chooses the pool and hashes. Runs on a thread."""
    caller = origin.caller
    able = _pools_for(asked, offer, caller)
    model, rooms = offer.pools[able[0]].model, {name: room for name, room in rooms.items() if name in able}
    largest = max((room.capacity for room in rooms.values()), default=None)
    request = validate(asked, model, largest, caller.output_limit)
    conversation = _conversation(asked, request, origin) if offer.rules else b""
    traits = Traits(caller.tenant.name, len(request.prompt_ids), request.max_tokens, conversation)
    staffed = [name for name, room in rooms.items() if room.staffed]
    if (name := choose_pool(offer.rules, traits, staffed)) not in staffed:
        name = choose_pool(offer.rules, traits, rooms)
    if name not in able:  # the rules have changed since the stream began
        name = next(iter(rooms), able[0])
    pool, room = offer.pools[name], rooms.get(name)
    if room is None:
        return Prepared(request, origin, traits, pool, pool.model, arrival, 0, [])
    # Another revision may have another tokenizer, chat template or defaults.
    if pool.model is not model or len(request.prompt_ids) + request.max_tokens > room.capacity:
        model = pool.model
        request = validate(asked, model, room.capacity, caller.output_limit)
    hashes = block_hashes(request.prompt_ids, room.block_size, caller.cache_salt)
    return Prepared(request, origin, traits, pool, model, arrival, room.block_size, hashes)


def _pools_for(asked: Asked, offer: Offer, caller: Caller) -> list[str]:
    """The default pool first, if it is among them. Only the model that began an answer may end it."""
    names = sorted(pools_open_to(offer.rules, caller.tenant.name), key=lambda name: (name != DEFAULT_POOL, name))
    if not (wanted := asked.resume and asked.resume.system_fingerprint):
        return names
    if same := [name for name in names if offer.pools[name].model.system_fingerprint == wanted]:
        return same
    problem = f"is {wanted[:100]!r}, but the model that began this answer is no longer served; ask again without resume"
    raise InvalidRequest("resume.system_fingerprint", problem)


def _conversation(asked: Asked, request: ValidRequest, origin: Origin) -> bytes:
    """A chat is known by its opening. A prompt's beginning would not do: all callers may share it."""
    if origin.session:
        return origin.session.encode(errors="replace")
    if asked.input.chat is None:
        return array("I", request.prompt_ids).tobytes()
    opening = []
    for message in asked.input.chat.messages:
        opening.append(message.content)
        if message.role == "user":
            break
    return json.dumps(opening).encode()
