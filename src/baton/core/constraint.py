"""Limits on which token may come next, such as a grammar's."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from baton.core.request import Record


class Constraint(Protocol):
    """The state of one choice. It never moves between workers: a new one accepts the emitted tokens again."""

    def mask(self) -> NDArray[np.int32]:
        """The tokens allowed next, as in `Draw.mask`. Called while the forward pass runs."""

    def accept(self, token_id: int) -> None: ...


# Makes the constraint of one choice as it is before any output, or None for a record that has none.
ConstraintFactory = Callable[[Record], Constraint | None]
