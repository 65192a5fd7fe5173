"""The result of `baton bench`, as it is saved. This is a public format: fields may be added, each with a default."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from baton.errors import StartError
from baton_bench.outcome import Targets
from baton_bench.scorecard import Price, Scorecard

FORMAT = "baton-bench"
VERSION = 1
FILE_NAME = "result.json"


@dataclass(frozen=True, kw_only=True)
class Server:
    """What was measured. None is what the server does not say."""

    url: str
    protocol: Literal["grpc", "openai"]
    model: str
    revision: str | None = None
    version: str | None = None
    devices: list[str] | None = None  # one for each worker: its name, role, device and make
    placement: str | None = None
    versions: dict[str, str] | None = None  # of the workers' libraries and driver


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where the client ran."""

    system: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: list[str]
    versions: dict[str, str]  # of Python and of packages


@dataclass(frozen=True, kw_only=True)
class WorkSource:
    name: str  # of the built-in work or the trace's file
    seed: int
    prompt_salt: int | None = None  # of the first point; each later one has the next
    trace_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """What the server's metrics and status said during one point. None is unknown."""

    preemptions: int | None = None
    peak_memory_bytes: int | None = None  # of the workers together
    peak_kv_usage: float | None = None  # of the fullest worker, from 0 to 1
    peak_running: int | None = None  # on the busiest worker
    peak_queued: int | None = None
    queued_at_cap: float | None = None  # of the time in which requests waited, the share with every batch full
    queued_for_kv: float | None = None  # the same, with no room for a request in any KV pool
    slow_link: str | None = None  # what Baton says of its worst link, if that is slow
    mean_queue_ms: float | None = None
    mean_tokenize_ms: float | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


@dataclass(frozen=True)
class Verdict:
    bottleneck: str  # a short name, such as `sequence cap`; `none` or `unknown` where there is no verdict
    evidence: str
    advice: str  # the one setting to try next


@dataclass(frozen=True)
class Slice:
    """One of the equal stretches of time into which a point is cut."""

    start_s: float
    offered_per_s: float
    completed_per_s: float
    output_tokens_per_s: float
    in_flight: int  # at its end
    ttft_p95_ms: float | None  # of the requests that were due in it


@dataclass(frozen=True, kw_only=True)
class Point:
    """One pass over the work."""

    label: str  # such as `4 requests/s`, `4 requests/s, back` or `--max-num-seqs 8`
    value: float | None = None  # of what the sweep varies
    returning: bool = False  # on a rate sweep's way back down
    scorecard: Scorecard
    server: ServerFacts = field(default_factory=ServerFacts)
    client_cpu: float | None = None  # the share of a core that the client used
    verdict: Verdict
    notes: list[str] = field(default_factory=list)  # why the figures may mislead
    timeline: list[Slice] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result:
    format: str = FORMAT
    version: int = VERSION
    name: str  # stands for the run in a comparison
    started_at: str  # ISO 8601, in UTC
    command: str  # as it was typed, less any key
    settings: dict[str, str | int | float | bool | None] = field(default_factory=dict)  # from variables too
    stopped_early: str | None = None  # why, if the run did not reach its end
    simulated: bool = False
    server: Server
    client: Machine
    work: WorkSource
    targets: Targets
    price: Price | None = None
    sweep: str | None = None  # `rate`, `max-num-batched-tokens` or `max-num-seqs`
    points: list[Point]


def encode_result(result: Result) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"


def read_result(path: Path) -> Result:
    """Reads a result's file, or the folder that holds it."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        content = file.read_bytes()
    except OSError as error:
        raise StartError(f"Cannot read the result {file}: {error.strerror}.") from error
    try:
        # An editor or a shell's redirection may have saved it with a byte order mark, or as UTF-16.
        document = msgspec.json.decode(content.decode(json.detect_encoding(content)))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise StartError(f'{file} is not a result of `baton bench`: it lacks "format": "{FORMAT}".')
        if (version := document.get("version")) != VERSION:
            raise StartError(f"{file} has format version {version!r}, and this Baton reads version {VERSION}.")
        return msgspec.convert(document, Result)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StartError(f"{file} is not a whole result of `baton bench`: {error}.") from error
