"""`baton bench` as a user runs it."""

import hashlib
import json
import shlex
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from baton.errors import StartError
from baton_bench.provenance import recorded_command
from baton_bench.result import read_result
from baton_bench.sweeps import rate_steps
from baton_cli.bench.commands import app
from baton_cli.terminal import CommandError
from tests.support.cluster import Process, free_port, wait_for
from tests.support.paced import Paced, in_thread

SAMPLE = Path(__file__).parent / "samples" / "result-v1.json"
SMALL = ("--workload", "chat", "--num-prompts", 4, "--output-scale", 0.1)


def bench(*arguments, fails_with=None):
    """In this process, which saves a start of Python. Returns the output."""
    ran = CliRunner().invoke(app, list(map(str, arguments)))
    if fails_with:
        assert isinstance(ran.exception, CommandError | StartError), ran.output
        assert fails_with in str(ran.exception)
    else:
        assert ran.exit_code == 0, (ran.output, ran.exception)
    return ran.output


@pytest.fixture(scope="module")
def url():
    with in_thread(Paced()) as url:
        yield url


def test_a_trace_is_swept_up_and_back_with_fresh_prompts(tmp_path):
    trace = tmp_path / "trace.csv"
    rows = [f"2023-11-16 18:15:4{second}.0,{20 + second},3" for second in range(4)]
    trace.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    flags = ("--sweep", "rate", "--sweep-values", "200,100", "--gpu-hour-price", 2, "--gpus", 1, "--num-warmups", 0)
    with in_thread(server := Paced()) as url:
        output = bench("--target", url, "--trace", trace, "--out", tmp_path / "run", *flags)
    result = read_result(tmp_path / "run")
    assert [(p.value, p.returning) for p in result.points] == [(100, False), (200, False), (100, True)]
    assert [p.scorecard.offered_per_s for p in result.points] == pytest.approx([100, 200, 100])
    assert result.work.trace_sha256 == hashlib.sha256(trace.read_bytes()).hexdigest()
    assert (result.stopped_early, result.server.revision, result.points[0].server.preemptions) == (None, None, None)
    prompts = [tuple(body["prompt"]) for body in server.bodies[1:]]
    assert (sorted(map(len, prompts)), len(set(prompts))) == (sorted([20, 21, 22, 23] * 3), 12)
    assert "cost per accepted response" in output
    assert (tmp_path / "run" / "report.html").stat().st_size


def test_a_rate_sweep_doubles_until_no_more_is_completed():
    points, rates = [], []
    for step in rate_steps([], 1, points):
        rates.append(step.value)
        points.append(SimpleNamespace(scorecard=SimpleNamespace(completed_per_s=min(step.value, 5))))
    assert rates == [1, 2, 4, 8, 16, 8, 4, 2, 1]


def test_a_flag_is_swept_on_a_new_server_each_time_and_a_failed_start_keeps_the_rest(tmp_path):
    port = free_port()
    server = f"{shlex.quote(sys.executable)} -m tests.support.paced {port} {{}}"
    command = f"cd {shlex.quote(str(Path(__file__).parents[2]))}; echo with {{}}; test {{}} != 3 && {server}"
    flags = ("--sweep", "max-num-seqs", "--sweep-values", "1,50,3", "--serve-command", command)
    bench("--target", f"http://127.0.0.1:{port}", *SMALL, "--out", tmp_path, *flags, fails_with="ended with status 1")
    result = read_result(tmp_path)
    assert [point.label for point in result.points] == ["--max-num-seqs 1", "--max-num-seqs 50"]
    assert result.points[1].scorecard.ttft_ms.p50 >= 49  # the value is this server's delay
    assert "status 1" in result.stopped_early
    assert "with 50" in (tmp_path / "server.log").read_text()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_ctrl_c_keeps_what_was_measured_and_the_key_is_nowhere(tmp_path):
    server = Paced(first_s=lambda index: 0 if index < 4 else 3600, key="sk-secret")
    flags = ("--max-concurrency", 1, "--num-warmups", 0, "--api-key", "sk-secret sk-2", "--out", tmp_path)
    with in_thread(server) as url, Process("bench", "--target", url, *SMALL, *flags) as process:
        wait_for(lambda: len(server.bodies) == 5, process.output)
        assert process.stop(signal.SIGINT) == 130
        assert "sk-secret" not in process.output()
    result = read_result(tmp_path)
    assert (result.points[0].scorecard.completed, result.points[0].scorecard.unfinished) == (3, 1)
    assert "interrupted" in result.stopped_early
    assert result.command.startswith(f"baton bench --target {url} --workload chat")
    assert not any("sk-secret" in file.read_text() for file in tmp_path.iterdir())


def test_no_form_of_a_key_is_in_the_recorded_command():
    serve = "HF_TOKEN=sk-2 baton up --api-key 'sk-3 x' --api-key=sk-4 --max-num-batched-tokens 8"
    command = recorded_command(["bench", "--api-key=sk-0", "--api-key", "sk-1", "--serve-command", serve])
    assert "sk-" not in command
    assert "--max-num-batched-tokens 8" in command


def test_a_result_is_never_overwritten(tmp_path, url):
    bench("--target", url, *SMALL, "--out", tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    bench("--target", url, *SMALL, "--out", tmp_path, fails_with="never overwritten")
    bench("compare", tmp_path, "--html", tmp_path / "report.html", fails_with="never overwritten")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target", "ftp://127.0.0.1"), "not a server's URL"),
        (("--target", "http://me:word@127.0.0.1"), "cannot have a user"),
        (("--api-key", "a\x1bb"), "ASCII"),
        (("--sweep", "max-num-seqs", "--sweep-values", "4"), "--serve-command"),
        (("--sweep", "rate", "--sweep-values", "1,nan"), "'nan'"),
        (("--sweep-values", "4"), "needs a --sweep"),
        (("--serve-command", "true"), "answers at"),
        (("--gpu-hour-price", 2), "needs --gpus"),
        (("--prompt-scale", 100), "the model takes 4,096"),
    ],
)
def test_what_cannot_work_is_explained_and_leaves_no_file(tmp_path, url, flags, message):
    bench("--target", url, *SMALL, "--out", tmp_path / "new", *flags, fails_with=message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_an_absent_server_is_named(tmp_path, scheme):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        target = f"{scheme}://127.0.0.1:{held.getsockname()[1]}"
        bench("--target", target, "--out", tmp_path, fails_with=f"No server answers at {target}")


def test_version_1_opens_and_a_comparison_says_what_differs(tmp_path, url):
    bench("--target", url, *SMALL, "--ttft-slo-ms", 77, "--out", tmp_path / "new")
    output = bench("compare", SAMPLE, tmp_path / "new", "--html", tmp_path / "both.html")
    assert f"{read_result(SAMPLE).points[0].scorecard.output_tokens_per_s:.0f}" in output
    assert "differ in --ttft-slo-ms (1000, 77)." in output
    assert "unknown" in output
    assert "paced" in (tmp_path / "both.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 2"), ({"format": "other"}, "not a result"), ({"points": [{}]}, "points[0]")],
)
def test_a_result_that_cannot_be_read_says_why(tmp_path, change, message):
    (tmp_path / "result.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change), "utf-16")
    bench("compare", tmp_path, fails_with=message)


def test_greedy_outputs_are_compared_as_text_however_they_are_cut_up(tmp_path, url):
    (tmp_path / "prompts").write_text("One\r\n\r\nTwo\r\n", "utf-8-sig")
    flags = ("--max-tokens", 6, "--prompts", tmp_path / "prompts")
    with in_thread(server := Paced(chunks=(4,))) as same:
        assert "All 2 outputs are the same" in bench("outputs", url, same, *flags)
    assert [(body["prompt"], body["temperature"]) for body in server.bodies] == [("One", 0), ("Two", 0)]
    with in_thread(Paced(word=lambda position: " ab\x1b" if position == 2 else " abc")) as other:
        output = bench("outputs", url, other, *flags, "--html", tmp_path / "page", fails_with="2 differ and 0 failed")
    assert r"second: after 11 characters, '\x1b abc" in output
    with in_thread(Paced(ending="cut")) as broken:
        bench("outputs", broken, broken, *flags, fails_with="0 differ and 2 failed")
