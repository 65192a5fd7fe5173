"""Prints text that came from elsewhere, such as a model's output, so that it cannot steer the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class CommandError(Exception):
    """Ends a command. The message is one sentence for the user."""


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_error(message: str) -> None:
    print("error:", " ".join(printable(message).split()), file=sys.stderr, flush=True)
