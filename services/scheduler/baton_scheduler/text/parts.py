"""What a choice's tokens turn into."""

from typing import NamedTuple


class ToolCall(NamedTuple):
    number: int  # among its choice's calls, from 0
    id: str
    name: str
    arguments: str  # the text of a JSON object


class Said(NamedTuple):
    """What one token has released."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
