"""Batches and draws for calling kernels directly."""

import random

import torch

from baton.core.plan import Chunk
from baton.engine.packing import pack_batch, pack_draws


def on_device(packed, device):
    return packed.open(packed.parcel.words.to(device))


def draws_on(device, draws, vocab_size):
    return on_device(pack_draws(draws, vocab_size), device)


def shuffled_chunks(spans, block_size, seed=0):
    """A chunk for each (earlier tokens, new tokens), on pages in random order; and the size of pool they need."""
    needs = [-(-(start + count) // block_size) for start, count in spans]
    free = list(range(sum(needs) + 3))
    random.Random(seed).shuffle(free)
    tables = [[free.pop() for _ in range(need)] for need in needs]
    chunks = [Chunk(start, [0] * count, table, 1) for (start, count), table in zip(spans, tables, strict=True)]
    return chunks, sum(needs) + 3


def batch_on(device, chunks, block_size):
    return on_device(pack_batch(chunks, block_size), device)


def fill_contexts(pool, chunks):
    """Random KV up to each chunk's end in a token-major pool, and NaN in every other slot."""
    block_size = pool.shape[-2]
    pool.fill_(torch.nan)
    for chunk in chunks:
        length = chunk.start + len(chunk.token_ids)
        for index, block in enumerate(chunk.blocks):
            pool[block, :, :, :, : length - index * block_size].normal_()
    return pool
