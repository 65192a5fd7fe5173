"""The settings that choose the work, shared by `baton bench` and `baton plan`."""

from dataclasses import dataclass
from typing import Literal

from baton.settings import setting


@dataclass(frozen=True)
class WorkSettings:
    """Which requests are sent, and when."""

    workload: (
        Literal[
            "short-chat", "long-context", "shared-prefix", "bursts", "mix", "single", "chat", "long", "agent", "stall"
        ]
        | None
    ) = setting(None, "The built-in work. Unset: `short-chat`, unless there is a --trace.")
    trace: str | None = setting(
        None, "A trace to replay: Azure's CSV, Mooncake's JSONL, or a file written by --record-trace."
    )
    num_prompts: int | None = setting(
        None, "How many requests to send. Unset: the workload's own number, or the whole trace.", min=1
    )
    request_rate: float | None = setting(
        None, "Requests a second, on average. A trace keeps its rhythm at this rate. Unset: the work's own pace.", min=0
    )
    burstiness: float | None = setting(
        None, "For built-in work: 1 gives Poisson arrivals, less gives bursts, more gives even gaps.", min=0.01, max=1e6
    )
    max_concurrency: int | None = setting(
        None, "The most requests open at once. With no rate or time scale, each is sent as another ends.", min=1
    )
    time_scale: float | None = setting(None, "Multiplies the times of arrival: 0.5 is twice as fast.", min=0, max=1e6)
    prompt_scale: float = setting(1.0, "Multiplies prompt lengths. Shared prefixes stay shared.", min=0, max=1000)
    output_scale: float = setting(1.0, "Multiplies output lengths.", min=0, max=1000)
    max_prompt_tokens: int | None = setting(None, "Cuts the end off longer prompts, after scaling.", min=1)
    seed: int = setting(0, "The seed of arrivals, lengths and shared prefixes.", min=0)
