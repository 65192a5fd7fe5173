"""Names for KV blocks. A name covers the block's tokens, all tokens before them and the tenant's salt."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

HASH_BYTES = 32


def block_hashes(token_ids: Sequence[int], block_size: int, salt: bytes, known: Sequence[bytes] = ()) -> list[bytes]:
    """The name of each full block of `token_ids`, going on from the `known` leading ones."""
    return [*known, *later_hashes(token_ids, block_size, salt, known)]


def later_hashes(token_ids: Sequence[int], block_size: int, salt: bytes, known: Sequence[bytes]) -> list[bytes]:
    """Those that follow the `known` ones."""
    hashes = []
    parent = known[-1] if known else sha256(b"baton block chain" + salt).digest()
    for end in range((len(known) + 1) * block_size, len(token_ids) + 1, block_size):
        parent = sha256(parent + array("I", token_ids[end - block_size : end]).tobytes()).digest()
        hashes.append(parent)
    return hashes
