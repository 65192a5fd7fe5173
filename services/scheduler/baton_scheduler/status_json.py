"""The status as JSON. `baton status` imports this too, so it must stay light."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message


def plain(value: Any) -> Any:
    """Protobuf's own JSON would write 64-bit numbers as strings. What is unset is None."""
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else plain(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return dict(sorted(value.items()))
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(item) for item in value]
    return value
