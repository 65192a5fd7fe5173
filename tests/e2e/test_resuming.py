"""Resuming with real workers, and a real scheduler that is killed or frozen."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from baton_client import Client, UnavailableError, _base
from tests.support.clients import Blocking
from tests.support.cluster import wait_for
from tests.support.traffic import seeded

PATTERN = r"(\d[a-z]é ){2000}"
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
PROMPT = list(range(100, 150))
LONG = {"max_tokens": 1000, "n": 2, "regex": PATTERN, "logprobs": 1, "temperature": 0.8, **PENALTIES}


@pytest.mark.parametrize("fields", [{}, {"response_format": {"regex": PATTERN}, "ignore_eos": False}])
def test_workers_go_on_from_any_token_with_the_very_tokens_and_logprobs(split, fields):
    request = seeded("resumed", 30, 12, n=2, **fields)
    request["sampling"] |= PENALTIES
    unbroken = split.generate(**request)
    for count in range(13):
        counts = count, (count * 5) % 13
        had = [
            {"index": c.index, "token_ids": c.token_ids[: counts[c.index]], "text_bytes": 0} for c in unbroken.choices
        ]
        reply = split.generate(**request, resume={"choices": had})
        assert reply.usage.output_tokens == unbroken.usage.output_tokens
        for rest, whole, start in zip(reply.choices, unbroken.choices, counts, strict=True):
            assert (rest.token_ids, rest.logprobs) == (whole.token_ids[start:], whole.logprobs[start:])
            assert (rest.text, rest.finish_reason) == (whole.text, whole.finish_reason)
    split.wait_until_idle()


@pytest.mark.parametrize("text", ["x", "<|im_start|>"])
def test_ids_that_the_grammar_refuses_are_the_callers_fault(split, text):
    with Client(split.address) as client:
        ids = client.tokenize("1") + client.tokenize(text)
    with pytest.raises(grpc.RpcError) as refusal:
        split.generate(
            prompt="a",
            response_format={"regex": r"\d+"},
            sampling={"seed": 1},
            resume={"choices": [{"token_ids": ids}]},
        )
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith("resume.choices has ids")
    split.wait_until_idle()


@pytest.mark.interop
def test_the_clients_ride_out_a_scheduler_that_is_killed_and_started_again(apart):
    def decoders():
        return [worker for worker in apart.status().workers if worker.role == "decode"]

    apart.wait_until_idle()
    workers = {worker.pid for worker in apart.status().workers}
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        clients = [stack.enter_context(kind(apart.address, timeout=240)) for kind in (Client, Blocking)]
        bare = apart.stream(**seeded("bare", 10, 30_000))
        whole = threads.submit(clients[0].generate, PROMPT, **LONG)
        streams = [stack.enter_context(client.stream(PROMPT, **LONG)) for client in clients]
        firsts = [(next(stream), stream.request_id) for stream in streams]
        wait_for(lambda: sum(worker.running for worker in decoders()) == 7, "not all have begun")
        apart.processes["scheduler"].stop(signal.SIGKILL)
        with pytest.raises(grpc.RpcError) as failure:
            list(bare)
        assert failure.value.code() is grpc.StatusCode.UNAVAILABLE
        rests = [threads.submit(list, stream) for stream in streams]
        apart.start("scheduler")

        for stream, (first, first_id), rest in zip(streams, firsts, rests, strict=True):
            parts, reply = [first, *rest.result()], stream.reply()
            unbroken = clients[0].generate(PROMPT, seed=stream.seed, **LONG)
            assert reply.request_id != first_id
            assert (reply.choices, reply.usage.output_tokens) == (unbroken.choices, 2000)
            assert "".join(part.text for part in parts if part.index == 0) == unbroken.text
        assert whole.result().choices == clients[0].generate(PROMPT, seed=whole.result().route.seed, **LONG).choices
    wait_for(lambda: {worker.pid for worker in apart.status().workers} == workers, "the workers have not come back")
    apart.wait_until_idle()


def test_a_frozen_scheduler_is_given_up(apart, monkeypatch):
    for option in "grpc.keepalive_time_ms", "grpc.http2.ping_timeout_ms":
        monkeypatch.setitem(_base._CHANNEL_OPTIONS, option, _base._CHANNEL_OPTIONS[option] // 20)
    scheduler = apart.processes["scheduler"].process
    with (
        Client(apart.address, timeout=30, max_retries=0) as client,
        client.stream(PROMPT, max_tokens=30_000, ignore_eos=True) as stream,
    ):
        next(stream)
        scheduler.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(UnavailableError):
                stream.reply()
        finally:
            scheduler.send_signal(signal.SIGCONT)
    apart.wait_until_serving()
    apart.wait_until_idle()
