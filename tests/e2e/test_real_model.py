"""SmolLM2-135M-Instruct, by its name on the hub."""

import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import START_DEADLINE_S, Cluster, Process

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 24
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "You explain things."}, {"role": "user", "content": "Why is the sky blue? " * 12}],
]
PROMPT = "def fibonacci(n):"


@pytest.fixture
def one_thread():
    """On a busy machine torch's threads spin while they wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_greedy_fp32_tokens_through_the_split_path_are_those_of_transformers(smollm, one_thread):
    flags = ("--device", "cpu", "--dtype", "float32", "--kv-cache-tokens", 1024, "--max-num-batched-tokens", 64)
    with Cluster(NAME, *flags) as baton:
        inputs = [{"prompt": PROMPT}, *({"chat": {"messages": chat}} for chat in CHATS)]
        calls = [baton.submit(**fields, max_tokens=MAX_TOKENS, sampling={"temperature": 0}) for fields in inputs]
        replies = [call.result() for call in calls]

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    reference = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    prompts = [tokenizer(PROMPT, return_tensors="pt")]
    prompts += [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in CHATS]
    for prompt, reply in zip(prompts, replies, strict=True):
        length = prompt["input_ids"].shape[1]
        expected = reference.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)[0, length:].tolist()
        assert (reply.route.transport, reply.usage.prompt_tokens) == ("nixl", length)
        assert list(reply.choices[0].token_ids) == expected
        assert reply.choices[0].text == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_demo_answers_shows_each_route_and_stops():
    with Process(program=(sys.executable, "-m", "baton_cli.demo"), env={"COLUMNS": "120"}) as demo:
        assert demo.process.wait(START_DEADLINE_S) == 0
        output = demo.output()
    assert "Paris" in output
    assert len(re.findall(r"prefill-0 -> decode-0, [\d.]+ MB of KV over nixl.*\n.*hand-off \d+ ms", output)) == 4
