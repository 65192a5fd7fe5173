"""The tenants of `--api-key` and of the file, with their keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton.errors import StartError
from baton_scheduler.classes import DEFAULT_TENANT
from baton_scheduler.config.document import Document, Key
from baton_scheduler.config.files import Files, UnreadableFile
from baton_scheduler.config.schema import TenantSection, Terms

_KEY = re.compile(r"[!-~]{1,1024}")
_KEY_FORM = "1 to 1024 printable ASCII characters without spaces"
_RESERVED = re.compile(rf"{DEFAULT_TENANT}|key-\d+")


@dataclass(frozen=True)
class TenantEntry:
    terms: Terms
    keys: Sequence[str] = field(default=(), repr=False)
    key_files: Sequence[Path] = ()

    @property
    def named(self) -> bool:
        """In the file, and not by its place among the flags."""
        return bool(self.key_files)


def read_tenants(flag_keys: Sequence[str], document: Document | None, files: Files) -> dict[str, TenantEntry]:
    """With no key at all, there is one tenant, which needs none. Raises StartError."""
    if not all(map(_KEY.fullmatch, flag_keys)):
        raise StartError(f"Each --api-key must be {_KEY_FORM}.")
    defaults = document.content.tenant_defaults if document else Terms()
    owners = {key: f"key-{number}" for number, key in enumerate(dict.fromkeys(flag_keys), 1)}
    tenants = {name: TenantEntry(defaults, [key]) for key, name in owners.items()}
    if document:
        for name, section in document.content.tenants.items():
            tenants[name] = _read_named(name, section, document, files, owners)
    return tenants or {DEFAULT_TENANT: TenantEntry(defaults)}


def without_revoked_keys(
    tenants: Mapping[str, TenantEntry], newer: Mapping[str, TenantEntry] | None, files: Files
) -> dict[str, TenantEntry]:
    """Leaves each tenant the keys that it still has in `newer`, or if that could not be read, in its key files."""
    left = {}
    for name, entry in tenants.items():
        if newer is None:
            listed = _still_in_files(entry, files) if entry.named else set(entry.keys)
        else:
            listed = set(newer[name].keys if name in newer else ())
        left[name] = replace(entry, keys=[key for key in entry.keys if key in listed])
    return left


def _still_in_files(entry: TenantEntry, files: Files) -> set[str]:
    lines: set[str] = set()
    for path in entry.key_files:
        try:
            lines.update(map(str.strip, files.text(path).splitlines()))
        except UnreadableFile:
            if not files.is_missing(path):  # a fault in reading says nothing of what the file holds
                return set(entry.keys)
    return lines


def _read_named(
    name: str, section: TenantSection, document: Document, files: Files, owners: dict[str, str]
) -> TenantEntry:
    if _RESERVED.fullmatch(name):
        raise document.error(("tenants", name), "is a name that Baton gives to tenants itself; choose another")
    keys, paths = [], [document.path.parent / file for file in section.key_files]
    for index, path in enumerate(paths):
        place = ("tenants", name, "key_files", index)
        for line, key in _keys_in(path, files, document, place):
            if owners.setdefault(key, name) != name:
                raise document.error(place, f"has on its line {line} a key of the tenant {owners[key]}")
            keys.append(key)
    inherited = document.content.tenant_defaults.model_dump(exclude_unset=True, exclude=section.model_fields_set)
    return TenantEntry(section.model_copy(update=inherited), keys, paths)


def _keys_in(path: Path, files: Files, document: Document, place: Key) -> Iterator[tuple[int, str]]:
    try:
        lines = [line.strip() for line in files.text(path).splitlines()]
    except UnreadableFile as error:
        raise document.error(place, f"must name a file of keys, but it {error}") from None
    keys = [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]
    if not keys:  # it may be half written
        raise document.error(place, "holds no key; to shut a tenant out, remove the tenant")
    for number, key in keys:
        if not _KEY.fullmatch(key):
            raise document.error(place, f"has on its line {number} no key of {_KEY_FORM}")
        yield number, key
