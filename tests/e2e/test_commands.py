"""`baton generate`, `chat` and `status` against a running Baton."""

import json
import os
import pty
import re
import signal

from baton_cli.terminal import printable
from tests.support.cluster import DEADLINE_S, Process, run_baton

OPTIONS = {"max_tokens": 12, "sampling": {"seed": 5}}
FLAGS = ("--max-tokens", 12, "--seed", 5)


def test_generate_prints_the_text_and_keeps_the_route_apart(split):
    result = run_baton("generate", "-", *FLAGS, "--scheduler-address", split.address, stdin="Once upon")
    assert result.stdout == printable(split.generate(prompt="Once upon", **OPTIONS).choices[0].text) + "\n"
    assert re.search(r"prefill-0 -> decode-0, [\d.]+ MB of KV over nixl", result.stderr)


def test_a_refusal_is_one_line(split):
    result = run_baton("generate", "Hi", "--max-tokens", 10**6, "--scheduler-address", split.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: max_tokens is 1000000, but .*\n", result.stderr)


def test_chat_sends_the_conversation_so_far(split):
    env = {"BATON_SCHEDULER_ADDRESS": split.address}
    result = run_baton("chat", *FLAGS, "--system", "Be brief.", stdin="One\n\nTwo\n", env=env)
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for question in ("One", "Two"):
        messages.append({"role": "user", "content": question})
        text = split.generate(chat={"messages": messages}, **OPTIONS).choices[0].text
        messages.append({"role": "assistant", "content": text})
        expected += printable(text) + "\n"
    assert result.stdout == expected


def test_on_a_terminal_ctrl_c_stops_an_answer_and_the_chat_goes_on(split):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, as would its children
    keyboard, terminal = pty.openpty()
    flags = ("--max-tokens", 30_000, "--temperature", 0, "--scheduler-address", split.address)
    with Process("chat", *flags, stdin=terminal) as chat:
        os.write(keyboard, b"Hello\n")
        chat.wait_for_output(r"> \s*\S")
        chat.process.send_signal(signal.SIGINT)
        chat.wait_for_output(r"\n> $")
        os.write(keyboard, b"\x04")  # Ctrl-D
        assert chat.process.wait(DEADLINE_S) == 0
        assert "tokens in" not in chat.output()  # the answer had not ended
    os.close(keyboard)
    os.close(terminal)
    split.wait_until_idle()


def test_status_lists_the_workers(split):
    split.wait_until_idle()
    status = json.loads(run_baton("status", "--json", "--scheduler-address", split.address).stdout)
    assert (status["serving"], status["queued"]) == (True, 0)
    workers = {(w["id"], w["role"], w["state"], w["kv_blocks_held"]) for w in status["workers"]}
    assert workers == {("prefill-0", "prefill", "ready", 0), ("decode-0", "decode", "ready", 0)}
    assert {worker["pid"] for worker in status["workers"]} < {child.pid for child in split.up.children()}
    by_its_pass = {"BATON_CLUSTER_SECRET": ""}
    table = run_baton("status", "--scheduler-address", split.address, env=by_its_pass).stdout
    assert re.search(r"decode-0 +decode +ready +cpu +\d+ +0 +0 of 16384", table)
    assert re.search(r"prefill-0 -> decode-0 +(ok|slow) +nixl +[\d.]+ GB/s", table)
