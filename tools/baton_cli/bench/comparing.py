"""`baton bench compare` and `baton bench outputs`."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from baton_bench.clients.connect import connect
from baton_bench.clients.interface import Call
from baton_bench.conditions import differences
from baton_bench.folder import claim
from baton_bench.greedy import PROMPTS, GreedyComparison, Pair, ask, read_prompts
from baton_bench.prompting import served_models
from baton_bench.report import render, render_greedy
from baton_bench.report.figures import run_name
from baton_bench.result import read_result
from baton_bench.settings import OutputsSettings
from baton_bench.status import describe_server, read_status
from baton_cli.bench.tables import say, show_side_by_side
from baton_cli.calls import checked_key
from baton_cli.terminal import CommandError

_SHOWN_CHARACTERS = 60


def compare_runs(paths: Sequence[Path], html: Path | None) -> None:
    results = [read_result(path) for path in paths]
    if html:
        with claim(html, "--html") as file:
            file.write(render(results).encode())
    show_side_by_side([(f"{run_name(result)}\n{point.label}", point) for result in results for point in result.points])
    say("")
    for result in results:
        if result.stopped_early:
            say(f"{result.name} stopped early. {result.stopped_early}")
    for difference in differences(results):
        say(f"The runs differ in {difference}.")


def compare_outputs(first: str, second: str, settings: OutputsSettings) -> None:
    prompts = read_prompts(Path(settings.prompts)) if settings.prompts else PROMPTS
    with ExitStack() as stack:
        file = stack.enter_context(claim(Path(settings.html), "--html")) if settings.html else None
        comparison = asyncio.run(_ask_both((first, second), prompts, settings))
        if file:
            file.write(render_greedy(comparison).encode())
    same, failed = sum(pair.same for pair in comparison.pairs), sum(pair.failed for pair in comparison.pairs)
    if same < len(prompts):
        raise CommandError(f"Of {len(prompts)} outputs, {len(prompts) - same - failed} differ and {failed} failed.")
    say(f"All {same} outputs are the same.")


async def _ask_both(urls: Sequence[str], prompts: Sequence[str], settings: OutputsSettings) -> GreedyComparison:
    """One request at a time, as on a GPU a request's batch mates can change its tokens."""
    async with AsyncExitStack() as stack:
        ends = []
        for url, key in zip(urls, (settings.api_key, settings.second_api_key or settings.api_key), strict=True):
            client = await stack.enter_async_context(connect(url, checked_key(key), settings.tls_ca_file))
            model = next(iter(await served_models(client, settings.served_model_name)))
            ends.append((client, describe_server(client, model, await read_status(client))))
        pairs: list[Pair] = []
        for prompt in prompts:
            answers = []
            for client, server in ends:
                call = Call(server.model, prompt, settings.max_tokens, settings.as_chat, greedy=True)
                answers.append(await ask(client, call, settings.request_timeout))
            pairs.append(Pair(prompt, (answers[0], answers[1])))
            _show_pair(pairs[-1])
        return GreedyComparison((ends[0][1], ends[1][1]), pairs)


def _show_pair(pair: Pair) -> None:
    say(f"{'same' if pair.same else 'failed' if pair.failed else 'differs':8}{pair.prompt[:_SHOWN_CHARACTERS]!r}")
    if not pair.same:
        at = pair.shared_characters
        for which, answer in zip(("first", "second"), pair.answers, strict=True):
            rest = f"after {at} characters, {answer.text[at : at + _SHOWN_CHARACTERS]!r}"
            say(f"        {which}: {answer.error or rest}")
