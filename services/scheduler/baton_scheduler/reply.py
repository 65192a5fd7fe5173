"""What a request has produced and its client has not yet taken."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from baton.core.request import Finish, Token
from baton_scheduler.errors import ClientStalled, RequestError, TooMuchUnread
from baton_scheduler.resuming import ResumedChoice
from baton_scheduler.text.parts import Said, ToolCall

# Both count tokens, and each of a token's top logprobs as one more.
MAX_UNREAD = 2**20
MAX_PER_UPDATE = 2**14  # keeps a message far below the 4 MiB that gRPC clients accept by default


@dataclass(slots=True)
class Delta:
    """What is new in one choice."""

    index: int
    texts: list[str] = field(default_factory=list)  # to be joined
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish: Finish | None = None


class Reply:
    """Filled by reports, which never wait for it. A client that falls behind gets fewer, larger updates."""

    def __init__(self, top_logprobs: int) -> None:
        self._updates: deque[dict[int, Delta]] = deque()  # by choice; all but the newest are full
        self._unread = 0  # tokens
        self._max_unread = MAX_UNREAD // (1 + top_logprobs)
        self._max_per_update = MAX_PER_UPDATE // (1 + top_logprobs)
        self._ended = False
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._streaming = False
        self._placed = False

    def resume(self, choices: Mapping[int, ResumedChoice]) -> None:
        """Before any token. What the client is owed goes first, each choice's counted as one token."""
        owed = {i: Delta(i, [each.owed], finish=each.finish) for i, each in choices.items() if each.owed or each.finish}
        if owed:
            self._updates.append(owed)
            self._unread = len(owed)

    def add(self, choice: int, said: Said, token: Token, finish: Finish | None) -> None:
        unread = self._unread
        if unread >= self._max_unread:
            raise TooMuchUnread(
                f"{self._max_unread} tokens of the reply are unread; stream it, and read it as fast as it comes"
            )
        if unread % self._max_per_update == 0:
            self._updates.append({})
            if self._streaming:
                self._changed.set()
        self._unread = unread + 1
        update = self._updates[-1]
        delta = update.get(choice) or update.setdefault(choice, Delta(choice))
        delta.texts.append(said.text)
        delta.tokens.append(token)
        if said.reasoning or said.calls:
            delta.reasoning += said.reasoning
            delta.calls += said.calls
        delta.finish = finish

    def end(self, error: RequestError | None) -> None:
        self._ended, self._error = True, error
        if isinstance(error, TooMuchUnread | ClientStalled):
            self._updates.clear()
            self._unread = 0
        self._changed.set()

    def note_placed(self) -> None:
        self._placed = True
        self._changed.set()

    async def placed(self) -> None:
        """Returns once workers have the request. Until then it may still be refused, which is raised."""
        while not (self._placed or self._ended):
            self._changed.clear()
            await self._changed.wait()
        if self._error and not self._placed:
            raise self._error

    async def updates(self, *, streaming: bool) -> AsyncIterator[tuple[list[Delta], bool]]:
        """Each update, and whether it is the last. A failure is raised after the tokens that came before it.

        Unless `streaming`, nothing comes until the reply is whole.
        """
        self._streaming = streaming
        while True:
            while not (self._ended or (streaming and self._unread)):
                self._changed.clear()
                await self._changed.wait()
            if self._error and not (streaming and self._unread):
                raise self._error
            deltas = self._take()
            last = self._ended and not self._unread and not self._error
            yield deltas, last
            if last:
                return
            if not streaming:
                await asyncio.sleep(0)  # a large reply must not stall the streams beside it

    def _take(self) -> list[Delta]:
        update = self._updates.popleft() if self._updates else {}
        self._unread = max(self._unread - self._max_per_update, 0)
        return [update[choice] for choice in sorted(update)]
