"""What a worker's decisions tell the world outside it."""

from typing import NamedTuple

from baton.core.request import Attempt, Finish, Token


class Emitted(NamedTuple):
    """A choice's next token."""

    attempt: Attempt
    choice: int
    position: int  # among the choice's output tokens, from 0
    token: Token
    finish: Finish | None
