"""A stream that is broken anywhere and resumed, from what its client received alone, equals the unbroken one."""

import json
import random
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from baton.core.request import Finish
from baton_scheduler.asked import AskedProgress
from baton_scheduler.resuming import Replay
from baton_scheduler.text.output import ChoiceText
from tests.scheduler.test_turns import forms, fragments, joined
from tests.support.dialects import write_family
from tests.support.pieces import EOS
from tests.support.standins import LENGTH, STOP, StandIn, running_scheduler, wait_until
from tests.support.web import CHAT, TEXT, Web, events_of

CALL = '<tool_call>{"name":"f"}</tool_call>'
PIECES = ["<think>one é</think>", " fox", "🦩", " EN", " END", "<tool", " \n", CALL, CALL + CALL, "é dog"]
MESSAGES = [{"role": "user", "content": "hello"}]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.none() | forms, fragments, st.sampled_from([[], ["END", "😀 f", "\n\n{"]]), st.data())
def test_reading_the_ids_again_holds_back_just_what_was_held_back(form, parts, stops, data):
    turn = "".join(parts).encode()[:300]
    cuts = data.draw(st.sets(st.integers(0, len(turn)), max_size=30))
    tokens = dict(enumerate([*(turn[start:end] for start, end in pairwise(sorted(cuts | {0, len(turn)}))), b"</s>"]))
    stop_token_ids = data.draw(st.sampled_from([frozenset(), frozenset([len(tokens) - 1])]))

    def read(text, start):
        for id in range(start, len(tokens)):
            last = (Finish.STOP if stop_token_ids else Finish.LENGTH) if id == len(tokens) - 1 else None
            said, finish = text.add(id, last)
            yield joined([said]), [call.number for call in said.calls], finish
            if finish:
                return

    unbroken = list(read(ChoiceText(tokens, stops, form), 0))
    replay = Replay(len(tokens), tokens, len(tokens), stops, stop_token_ids, form)
    for count in range(1, len(unbroken) + 1):
        resumed = replay.choices([AskedProgress(0, range(count), text_bytes=0)], 1)[0]
        assert resumed.owed == "".join(text for (_, text, _), _, _ in unbroken[:count])
        assert resumed.finish == unbroken[count - 1][2]
        assert resumed.finish or list(read(resumed.text, count)) == unbroken[count:]


@dataclass
class Joined:
    """All that a client has of one choice."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: object = None

    def add(self, text, reasoning, calls, ids, logprobs, finish):
        assert not (self.finish and (ids or calls or reasoning))
        self.text += text
        self.reasoning += reasoning
        self.calls += calls
        self.ids += ids
        self.logprobs += logprobs
        self.finish = finish or self.finish


class OverGrpc:
    """A message of either front is read as its fingerprint, its choices' parts by index, and its usage."""

    has_calls = True

    def __init__(self, fleet):
        self._fleet = fleet

    def _fields(self, options, seed=None, resume=None):
        chat = {"messages": MESSAGES, "tools": [{"name": "f"}]}
        return {"chat": chat, "logprobs": 0, "sampling": {"seed": seed}, "resume": resume, **options}

    @contextmanager
    def begin(self, options):
        stream = self._fleet.stream(**self._fields(options))
        yield int(dict(stream.initial_metadata())["x-baton-seed"]), map(self._read, stream)

    def resume(self, options, seed, resume):
        return [self._read(message) for message in self._fleet.stream(**self._fields(options, seed, resume))]

    def _read(self, message):
        parts = {}
        for c in message.choices:
            calls = [(call.name, call.arguments) for call in c.tool_calls]
            parts[c.index] = (c.text, c.reasoning, calls, c.token_ids, c.logprobs, c.finish_reason)
        usage = (message.usage.prompt_tokens, message.usage.output_tokens) if message.HasField("usage") else None
        return message.system_fingerprint, parts, usage


class OverHttp:
    def __init__(self, web, path):
        self._web, self._path, self.has_calls = web, path, path == CHAT

    def _body(self, options):
        chat = {"messages": MESSAGES, "tools": [{"type": "function", "function": {"name": "f"}}], "logprobs": True}
        streamed = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        return (chat if self._path == CHAT else {"prompt": "hello", "logprobs": 0}) | streamed | options

    @contextmanager
    def begin(self, options):
        with self._web.stream("POST", self._path, json=self._body(options)) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            yield int(response.headers["x-baton-seed"]), self._read(chunks)

    def resume(self, options, seed, resume):
        body = self._body(options) | {"seed": seed, "resume": resume}
        return list(self._read(events_of(self._web.ask(self._path, body).text)))

    def _read(self, chunks):
        for chunk in chunks:
            parts, usage = {}, chunk["usage"]
            for c in chunk["choices"]:
                if "token_ids" in c:  # not the opening of a chat's choice
                    delta = c.get("delta", {"content": c.get("text")})
                    calls = [(call["index"], call["function"]) for call in delta.get("tool_calls", ())]
                    said = delta.get("content", ""), delta.get("reasoning", ""), calls
                    logprobs = list(zip(*c["logprobs"].values(), strict=True))
                    parts[c["index"]] = (*said, c["token_ids"], logprobs, c["finish_reason"])
            if parts or usage:
                yield chunk["system_fingerprint"], parts, usage and (usage["prompt_tokens"], usage["completion_tokens"])


class Scripted(StandIn):
    """Generates each choice's script."""

    def __init__(self, fleet, scripts):
        super().__init__(fleet.address, "decode")
        self._scripts = scripts

    def step(self, record, choice, position):
        id = self._scripts[choice][position]
        finish = STOP if id == EOS else LENGTH if position + 1 == record.max_tokens else None
        self.emit(record, [id], start=position, choice=choice, finish=finish, logprob=-position - choice / 4)

    def answer_all(self, seed):
        """Until it dies. Another seed or other ids get another answer, as they would from a model."""
        while not isinstance(order := self._orders.get(), grpc.RpcError):
            record = order.decode.record
            for choice in record.choices:
                script, start = self._scripts[choice], len(record.emitted_ids)
                self.prefilled(record)
                if (record.sampling.seed, record.emitted_ids) != (seed, script[:start]):
                    self.emit(record, [7], start=start, choice=choice, finish=LENGTH)
                for position in range(start, min(len(script), record.max_tokens)):
                    self.step(record, choice, position)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen")


@pytest.fixture(scope="module")
def fleet(folder):
    with running_scheduler(folder, placement="colocate") as fleet:
        yield fleet


@pytest.fixture(params=["grpc", CHAT, TEXT])
def front(request, fleet):
    with Web(fleet.url) as web:
        yield OverGrpc(fleet) if request.param == "grpc" else OverHttp(web, request.param)


def join(messages, choices=None):
    choices = defaultdict(Joined) if choices is None else choices
    for _, parts, _ in messages:
        for index, part in parts.items():
            choices[index].add(*part)
    return choices


def token_by_token(front, worker, options, chance):
    """The seed and the messages of an unbroken stream, whose choices take turns at random."""
    with front.begin(options) as (seed, stream):
        record, messages, running = worker.order("decode").record, [], dict.fromkeys(range(options["n"]), 0)
        worker.prefilled(record)
        while running:
            choice = chance.choice(list(running))
            worker.step(record, choice, running[choice])
            running[choice] += 1
            messages.append(next(stream))
            if join(messages[-1:])[choice].finish:
                del running[choice]
        return seed, [*messages, *stream]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (0, {"n": 1, "max_tokens": 200}),
        (1, {"n": 3, "max_tokens": 14, "stop": [" END", "🦩!"]}),
        (2, {"n": 2, "max_tokens": 40, "stop": [" END"]}),
    ],
)
def test_a_stream_resumed_after_any_message_equals_the_unbroken_one(fleet, front, folder, case, options):
    chance, tokenizer = random.Random(case), Tokenizer.from_file(str(folder / "tokenizer.json"))
    turns = ["".join(chance.choices(PIECES, k=5)) for _ in range(options["n"])]
    turns[0] = [f"<think>é</think>a🦩{CALL} <t{CALL}", " EN🦩 END more", "é"][case]
    worker = Scripted(fleet, [[*tokenizer.encode(turn, add_special_tokens=False).ids, EOS] for turn in turns])
    try:
        seed, messages = token_by_token(front, worker, options, chance)
        threading.Thread(target=worker.answer_all, args=(seed,), daemon=True).start()
        unbroken, fingerprint, usage = join(messages), messages[0][0], messages[-1][2]
        assert fingerprint
        assert usage[1] == sum(len(choice.ids) for choice in unbroken.values())
        if case == 0 and front.has_calls:
            assert (unbroken[0].reasoning, len(unbroken[0].calls)) == ("é", 2)
        for count in range(len(messages) + 1):
            received = join(messages[:count])
            resume = {"choices": [], "system_fingerprint": fingerprint}
            for index, choice in received.items():
                resume["choices"].append({"index": index, "token_ids": choice.ids})
                if chance.random() < 0.5:  # its caller got only part of the text
                    choice.text = choice.text[: chance.randint(0, len(choice.text))]
                    resume["choices"][-1]["text_bytes"] = len(choice.text.encode())
            rest = front.resume(options, seed, resume)
            assert (join(rest, received), rest[-1][2]) == (unbroken, usage), count
            assert all(choice.finish for choice in join(rest).values())
    finally:
        worker.die()
        wait_until(lambda: not fleet.status().workers)
