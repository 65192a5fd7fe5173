"""Makes requests longer or shorter, keeping what their prompts share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from baton_bench.work.request import Request, Segment
from baton_bench.work.settings import WorkSettings


def resized(request: Request, settings: WorkSettings) -> Request:
    if settings.prompt_scale != 1 or settings.max_prompt_tokens:
        prompt = tuple(_scaled(request.prompt, settings.prompt_scale, settings.max_prompt_tokens))
        request = replace(request, prompt=prompt)
    if settings.output_scale != 1:
        output_tokens = max(1, round(request.output_tokens * settings.output_scale))
        if (leave_at := request.cancel_after_tokens) is not None:
            leave_at = max(1, round(leave_at * settings.output_scale))
            output_tokens = max(output_tokens, leave_at + 1)  # or the request would finish first
        request = replace(request, output_tokens=output_tokens, cancel_after_tokens=leave_at)
    return request


def _scaled(prompt: Sequence[Segment], scale: float, limit: int | None) -> Iterator[Segment]:
    """Scales where segments end, not their lengths: rounding then cannot add up, and equal prefixes stay equal."""
    old_end = new_start = 0
    for seed, tokens in prompt:
        old_end += tokens
        new_end = max(1, round(old_end * scale))
        if limit is not None:
            new_end = min(new_end, limit)
        if new_end > new_start:
            yield Segment(seed, new_end - new_start)
        new_start = new_end
