"""What has to be equal for a comparison of runs to be fair."""

from collections.abc import Sequence
from dataclasses import fields

from baton_bench.result import Result
from baton_bench.work.settings import WorkSettings

_WORK_FLAGS = [field.name for field in fields(WorkSettings) if field.name not in ("workload", "trace", "seed")]
_SHOWN_HASH_DIGITS = 12


def differences(results: Sequence[Result]) -> list[str]:
    """Each is a condition and the runs' values of it, such as `--seed (0, 7)`."""
    conditions = [_conditions(result) for result in results]
    values = {name: [each[name] for each in conditions] for name in conditions[0]}
    return [f"{name} ({', '.join(map(_shown, row))})" for name, row in values.items() if len(set(row)) > 1]


def _conditions(result: Result) -> dict[str, object]:
    trace_hash = result.work.trace_sha256
    return {
        "work": f"trace {trace_hash[:_SHOWN_HASH_DIGITS]}" if trace_hash else result.work.name,
        "model": result.server.model,
        "--seed": result.work.seed,
        "--ttft-slo-ms": result.targets.ttft_ms,
        "--itl-slo-ms": result.targets.itl_ms,
        "--sweep rate": "yes" if result.sweep == "rate" else "no",
    } | {
        f"--{name.replace('_', '-')}": result.settings.get(name) for name in (*_WORK_FLAGS, "prompts_as", "max_retries")
    }


def _shown(value: object) -> str:
    return "unset" if value is None else str(value).removesuffix(".0")
