"""From a prompt's segments to token ids for a server, or straight to block names for the simulator."""

from collections.abc import Sequence
from hashlib import blake2b, shake_128

import numpy as np

from baton_bench.work.request import Segment


def seed_of(*parts: int | str) -> int:
    """A segment's seed, the same for the same parts on every machine."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


def token_ids(prompt: Sequence[Segment], vocabulary: range, salt: int = 0) -> list[int]:
    """Another `salt` gives other ids with the same sharing, so that no run is answered from the last one's cache."""
    noise = b"".join(shake_128(b"%d %d" % (salt, seed)).digest(4 * tokens) for seed, tokens in prompt)
    ids: list[int] = (np.frombuffer(noise, "<u4") % len(vocabulary) + vocabulary.start).tolist()
    return ids


def block_names(prompt: Sequence[Segment], block_size: int) -> tuple[bytes, ...]:
    """Stands in for the hashes of the prompt's full blocks: names are equal where the ids up to there would be."""
    names: list[bytes] = []
    run, start = b"", 0
    for seed, tokens in prompt:
        # A segment's own length is left out, as a shorter one is a prefix of a longer one.
        run = blake2b(run + b"%d %d" % (start, seed), digest_size=24).digest()
        start += tokens
        names += [run + index.to_bytes(8) for index in range(len(names), start // block_size)]
    return tuple(names)
