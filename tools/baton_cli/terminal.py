"""What a command shows its user. Text from elsewhere, such as a model's output, cannot steer the terminal."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import StartError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class CommandError(Exception):
    """Ends a command. The message is one sentence for the user."""


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_error(message: str) -> None:
    print("error:", " ".join(printable(message).split()), file=sys.stderr, flush=True)


@contextmanager
def as_command() -> Iterator[None]:
    """Wraps a whole command, so that a failure which the user can mend is one line on stderr."""
    # gRPC's C core notes each connection that a peer closes, in a format of its own. Child processes inherit this.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        yield
    except (StartError, CommandError) as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
