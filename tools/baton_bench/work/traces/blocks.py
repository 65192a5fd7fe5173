"""A prompt of which a trace gives only the length and an id for each block."""

from baton_bench.work.prompts import seed_of
from baton_bench.work.request import Segment
from baton_bench.work.traces.lines import BadValue


def prompt_of(tokens: int, block_ids: list[str], block_tokens: int, seed: int, index: int) -> tuple[Segment, ...]:
    """The last block may be partial. Tokens that no id covers belong to request number `index` alone."""
    if (len(block_ids) - 1) * block_tokens >= tokens:
        raise BadValue(
            f"has {len(block_ids)} ids of blocks of {block_tokens} tokens, too many for a prompt of {tokens}; "
            "delete the extra ids, or shorten prompts with --prompt-scale or --max-prompt-tokens instead."
        )
    prompt = [
        Segment(seed_of(seed, "block", block_id), min(block_tokens, tokens - place * block_tokens))
        for place, block_id in enumerate(block_ids)
    ]
    if (rest := tokens - len(block_ids) * block_tokens) > 0:
        prompt.append(Segment(seed_of(seed, "row", index), rest))
    return tuple(prompt)
