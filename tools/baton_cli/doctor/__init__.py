"""`baton doctor`: `survey` gathers facts about the machine, and `checks` judges them."""

import textwrap

from baton.settings import EngineSettings, ModelSettings
from baton_cli.doctor.checks import Finding, judge
from baton_cli.doctor.survey import survey
from baton_cli.terminal import CommandError, printable

COLUMN = 21
WIDTH = 120


def run_doctor(model: ModelSettings, engine: EngineSettings, kv_transport: str, allowed_gpus: str | None) -> None:
    findings = judge(survey(model, engine, kv_transport, allowed_gpus), engine)
    for check, finding in findings.items():
        print(_lines(check, finding), flush=True)
    if failed := [check for check, finding in findings.items() if finding.verdict == "FAIL"]:
        raise CommandError(f"Baton cannot serve here until these are mended: {', '.join(failed)}.")


def _lines(check: str, finding: Finding) -> str:
    lines = _wrap(f"{finding.verdict:6}{check}", finding.text)
    return f"{lines}\n{_wrap('', f'Remedy: {finding.remedy}')}" if finding.remedy else lines


def _wrap(head: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=head.ljust(COLUMN),
        subsequent_indent=" " * COLUMN,
        break_long_words=False,
        break_on_hyphens=False,
    )
