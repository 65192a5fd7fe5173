"""What a worker's decisions tell the world outside it."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.core.request import Attempt, Finish, Token
from baton.core.steps import Step


class Emitted(NamedTuple):
    """A choice's next token."""

    attempt: Attempt
    choice: int
    position: int  # among the choice's output tokens, from 0
    token: Token
    finish: Finish | None


class Admitted(NamedTuple):
    """A prompt has room and will be computed here."""

    attempt: Attempt


class Prefilled(NamedTuple):
    """A prompt is computed, and each choice has its first token."""

    attempt: Attempt
    cached_tokens: int


class Offered(NamedTuple):
    """A source's next blocks are written. The last offer, and only that, has each choice's first token."""

    attempt: Attempt
    blocks: tuple[int, ...]
    tokens: tuple[Emitted, ...] = ()


class Reserved(NamedTuple):
    """A destination has a block for each of the prompt's. The first `cached_blocks` are filled already."""

    attempt: Attempt
    blocks: tuple[int, ...]
    cached_blocks: int


class Recalled(NamedTuple):
    """An older request needs the blocks of a source or a destination. They stay held until it is cancelled."""

    attempt: Attempt


class Returned(NamedTuple):
    """Choices that this worker has dropped, for the scheduler to place again."""

    attempt: Attempt
    choices: tuple[int, ...]  # empty: all of the attempt's
    preempted: bool
    reason: str


class Failed(NamedTuple):
    """A choice's constraint cannot go on, so the request is to fail. The reason may quote the request."""

    attempt: Attempt
    reason: str


class Ended(NamedTuple):
    """Nothing of an attempt is left to run. It is that attempt's last event."""

    attempt: Attempt


Event = Admitted | Prefilled | Offered | Reserved | Recalled | Returned | Failed | Ended


class News(NamedTuple):
    """All that has happened since the last news, and the state that it left."""

    tokens: Sequence[Emitted]
    events: Sequence[Event]
    evicted_hashes: Sequence[bytes]
    cached_hashes: Sequence[bytes]
    running: int
    blocks_held: int
    waiting: int = 0
    step: Step | None = None  # the one that has just ended
