"""Starting, failing to start, and stopping."""

import re
import signal
import socket
import threading

import grpc
import pytest

from tests.support.cluster import DEADLINE_S, START_DEADLINE_S, Cluster, Process, is_alive, run_baton, wait_for
from tests.support.hub import Hub
from tests.support.traffic import answer, seeded

SMALL = ("--device", "cpu", "--kv-cache-tokens", 2**15)
ONE_WORKER = ("--placement", "colocate", "--prefill", 0)


def assert_refused(result, reason):
    """Besides its logs, the command has written one sentence."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert result.returncode == 1
    assert len(lines) == 1, result.stderr
    assert re.fullmatch(f"error: .*{reason}.*", lines[0])
    assert "Traceback" not in result.stderr + result.stdout


def test_a_wrong_model_name_ends_the_start():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        result = run_baton("up", "--model", "maker/typo", env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"})
        hub.shutdown()
    assert_refused(result, "maker/typo is neither a folder nor a model on the hub; check --model")


@pytest.mark.parametrize(("flag", "other"), [("--grpc-port", "--http-port"), ("--http-port", "--grpc-port")])
def test_a_taken_port_ends_the_start(model, flag, other):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run_baton("up", "--model", model, flag, port, other, 0), f"{port}.*{flag}")


def test_too_little_memory_ends_the_start_and_is_said_once(model):
    result = run_baton("up", "--model", model, "--grpc-port", 0, "--device", "cpu", "--kv-cache-tokens", 10**13)
    assert_refused(result, "lower --kv-cache-tokens")


def test_split_placement_needs_both_kinds_of_worker():
    assert_refused(run_baton("up", "--prefill", 0), "--placement colocate")


def started_children(up, count):
    up.wait_for_output("starting the scheduler")
    children = up.children()
    assert len(children) == count
    return children


def test_a_signal_while_loading_stops_everything(model):
    with Process("up", "--model", model, "--grpc-port", 0, *SMALL) as up:
        children = started_children(up, 3)
        assert up.stop(signal.SIGTERM) == 0
        assert not any(map(is_alive, children))


def test_a_death_during_the_start_is_reported_and_ends_the_rest(model):
    with Process("up", "--model", model, "--grpc-port", 0, *SMALL) as up:
        children = started_children(up, 3)
        next(child for child in children if "decode" in child.cmdline()).kill()
        assert up.process.wait(DEADLINE_S) == 1
        assert "error: decode-0 was killed" in up.output()
        assert not any(map(is_alive, children))


def test_sigterm_lets_streams_finish_and_ctrl_c_fails_them_and_stops_cleanly(model):
    with Cluster(model, *SMALL, "--drain-timeout", 600) as baton:
        assert "prefill-0: loading weights" in baton.up.output()
        children = baton.up.children()
        stream = baton.stream(prompt="Hello", max_tokens=30_000, ignore_eos=True)
        next(stream), next(stream)  # by the second token, the workers are connected to each other
        short = baton.stream(prompt="Hello", max_tokens=500, ignore_eos=True)
        next(short)
        baton.up.process.terminate()
        wait_for(lambda: baton.status().draining, "not draining")
        assert baton.submit(prompt="Too late").code() is grpc.StatusCode.UNAVAILABLE
        assert list(short)[-1].usage.output_tokens == 500
        assert {worker.state for worker in baton.status().workers} == {"ready"}
        assert baton.up.stop(signal.SIGINT) == 0
        with pytest.raises(grpc.RpcError) as failure:
            list(stream)
        assert failure.value.code() is grpc.StatusCode.UNAVAILABLE
        assert not any(map(is_alive, children))
        assert not re.search('without waiting|"error"', baton.up.output())
        assert all(line.startswith(("{", "[")) for line in baton.up.output().splitlines())  # logs and progress


def test_sigkill_leaves_nothing_behind_not_even_a_frozen_worker(model):
    with Cluster(model, *SMALL, *ONE_WORKER) as baton:
        baton.generate(prompt="Hello", response_format={"regex": "a"})  # starts a process that tries grammars
        children = baton.up.children()
        assert len(children) == 3
        next(child for child in children if "decode" in child.cmdline()).suspend()
        baton.up.stop(signal.SIGKILL)
        try:
            wait_for(lambda: not any(map(is_alive, children)), "a child is left", 30)
        finally:
            for child in filter(is_alive, children):
                child.kill()


@pytest.mark.parametrize("service", ["scheduler", "prefill"])
def test_a_lone_service_stops_cleanly_and_is_taken_back(apart, service):
    """The fixture starts the workers first; this also starts a worker after the scheduler."""
    request = seeded(f"restart {service}")
    before = apart.generate(**request)
    assert apart.processes[service].stop() == 0
    assert "Traceback" not in apart.processes[service].output()
    if service != "scheduler":
        alone = apart.generate(**request)
        assert (alone.route.transport, answer(alone)) == ("none", answer(before))
    apart.start(service)
    wait_for(lambda: [link.state for link in apart.status().links] in (["ok"], ["slow"]), "no link", START_DEADLINE_S)
    after = apart.generate(**request)
    assert after.route.transport == "grpc"
    assert answer(after) == answer(before)


def test_a_stream_goes_on_unchanged_when_its_decode_worker_is_killed(apart):
    decoders = [apart.processes["decode"], apart.start("decode")]
    decoders[1].wait_for_output("attached")
    apart.wait_until_idle()
    request = seeded("killed", 100, 1500, ignore_eos=False, response_format={"regex": r"(\d[a-z] ){2000}"})
    stream = apart.stream(**request)
    [busy] = wait_for(lambda: [w.pid for w in apart.status().workers if w.role == "decode" and w.running], "no start")
    next(decoder.process for decoder in decoders if decoder.process.pid == busy).kill()
    parts = list(stream)
    assert parts[-1].route.attempts == 2
    entries = [entry for part in parts for choice in part.choices for entry in choice.logprobs]
    assert re.fullmatch(r"(\d[a-z] )+(\d[a-z]?)?", "".join(choice.text for part in parts for choice in part.choices))
    assert entries == list(apart.generate(**request).choices[0].logprobs)
    apart.wait_until_idle()
