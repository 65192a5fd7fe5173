"""Reasoning, text and calls, read from a turn as it comes."""

import asyncio
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.request import Finish, Token
from baton_scheduler.reply import Reply
from baton_scheduler.text.dialects import MARKERS, Dialect, Thinking
from baton_scheduler.text.output import ChoiceText
from baton_scheduler.text.turn import TurnForm, TurnParser

HERMES, LLAMA, LIST, NAMED = (TurnForm(Thinking.MAYBE, dialect, frozenset(["f", "g"])) for dialect in Dialect)
ARGUMENTS = r'{"s": "}</tool_call>[TOOL_CALLS]\"\\ é😀", "n": [1.10, 1e999, {"k": null}]}'
F, G = ("f", ARGUMENTS), ("g", "{}")


def written(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def tagged(*call):
    return f"<tool_call>\n{written(*call)}\n</tool_call>"


def joined(parts):
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def read(form, pieces):
    parser = TurnParser(form)
    return joined([*(parser.feed(piece, last=False) for piece in pieces), parser.feed("", last=True)])


TURNS = [
    (HERMES, f"Let me see.\n{tagged(*F)}\n{tagged(*G)}\n", ("", "Let me see.", [F, G])),
    (HERMES, f"a {tagged(*G)}\nb ", ("", "a\nb ", [G])),
    (HERMES, '<tool_call>{"arguments":{},"name":"g"}', ("", "", [G])),
    (HERMES, '<tool_call>[{"name": "g"}, {"name": "g"}]</tool_call>', ("", "", [G, G])),
    (HERMES, f'<tool_call>{{"name": "f"\n{tagged(*G)}', ("", '<tool_call>{"name": "f"', [G])),
    (HERMES, f"<think>\nUse {tagged(*G)}?\n</think>\n\n{tagged(*F)}", (f"Use {tagged(*G)}?", "", [F])),
    (HERMES, "<think>\n\n</think>\n\n\n x <think>y</think>", ("", "\n x <think>y</think>", [])),
    (HERMES, "<think>cut short </thi", ("cut short </thi", "", [])),
    (replace(HERMES, thinking=Thinking.BEGUN), "\nhm\n</think>\n\nyes", ("hm", "yes", [])),
    (replace(HERMES, parallel=False), f"{tagged(*F)}\n{tagged(*G)} more", ("", "", [F])),
    (replace(HERMES, formatted=True), tagged(*G), ("", "", [G])),
    (LLAMA, written(*F, "parameters"), ("", "", [F])),
    (LLAMA, f"<|python_tag|>{written(*F, 'parameters')}; {written(*G, 'parameters')}", ("", "", [F, G])),
    (LLAMA, f"Sure. <|python_tag|>{written(*G)}", ("", "Sure.", [G])),
    (LIST, f'[TOOL_CALLS] [{written(*F)}, {{"name": "g", "arguments": {{}}, "id": "abcdefghi"}}]', ("", "", [F, G])),
    (NAMED, f"So:[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}", ("", "So:", [F, G])),
    (NAMED, "[TOOL_CALLS]g{}", ("", "", [G])),
]
ONLY_TEXT = [
    (HERMES, " \n<thin plain <tool_cal \n"),
    (HERMES, "a\n" + tagged(*F)[:40]),
    (HERMES, tagged("unknown", "{}")),
    (HERMES, tagged("f", "[1]")),
    (HERMES, tagged("f", '{"a": NaN}')),
    (HERMES, tagged("f", '{"a": 1,}')),
    (HERMES, '<tool_call>{"name": ["f"]}</tool_call>'),
    (HERMES, f"<tool_call>{written(*G)} and so</tool_call>"),
    (HERMES, tagged("f", '{"a":' + "[" * 20_000 + "]" * 19_999 + "}")),
    (replace(HERMES, formatted=True), f'"{tagged(*G)}"'),
    (replace(HERMES, thinking=Thinking.NO, dialect=None), f"<think>a</think>{tagged(*G)}"),
    (LLAMA, '{"name": "f"}'),
    (LLAMA, f"For example {written(*G, 'parameters')}"),
    (LLAMA, '<|python_tag|>search.call(query="a")'),
    (LIST, f"[TOOL_CALLS][{written(*G)}, {{"),
    (NAMED, '[TOOL_CALLS]f[ARGS]{"a": '),
]
TURNS += [(form, text, ("", text, [])) for form, text in ONLY_TEXT]


@pytest.mark.parametrize(("form", "text", "expected"), TURNS, ids=range(len(TURNS)))
def test_a_turn_whole_and_character_by_character(form, text, expected):
    assert read(form, [text]) == read(form, text) == expected


def test_text_and_calls_are_released_as_soon_as_they_are_certain():
    parser = TurnParser(HERMES)
    pieces = ["<think>", "a ", "b</", "think>\n\nc <", "d <tool_call>", written(*G), "</tool_call>"]
    released = [joined([parser.feed(piece, last=False)]) for piece in pieces]
    nothing = ("", "", [])
    assert released == [nothing, ("a", "", []), (" b", "", []), ("", "c", []), ("", " <d", []), nothing, ("", "", [G])]


def test_calls_are_numbered_and_have_ids_that_every_template_takes():
    calls = TurnParser(HERMES).feed(tagged(*G) * 3, last=True).calls
    assert [call.number for call in calls] == [0, 1, 2]
    assert len({call.id for call in calls if re.fullmatch("[A-Za-z0-9]{9}", call.id)}) == 3


def choice_of(form, tokens, stops=(), finish=Finish.STOP):
    """What each token releases, up to the choice's end. The last token has no text."""
    choice = ChoiceText(dict(enumerate([*tokens, b""])), stops, form)
    for id in range(len(tokens) + 1):
        said, ending = choice.add(id, finish if id == len(tokens) else None)
        yield said, Token(id), ending
        if ending:
            return


@pytest.mark.parametrize(
    ("form", "stops", "finish", "expected"),
    [
        (HERMES, [], Finish.STOP, (("x", " then x", [F]), 3, Finish.TOOL_CALLS)),
        (HERMES, [], Finish.LENGTH, (("x", " then x", [F]), 3, Finish.LENGTH)),
        (HERMES, ["x", "null"], Finish.LENGTH, (("x", " then ", [F]), 2, Finish.TOOL_CALLS)),
        (replace(HERMES, parallel=False), [], Finish.LENGTH, (("x", "", [F]), 1, Finish.TOOL_CALLS)),
    ],
)
def test_where_and_why_a_choice_with_a_call_ends(form, stops, finish, expected):
    *_, (_, last, ending) = steps = list(
        choice_of(form, [b"<think>x</think>", tagged(*F).encode(), b" then x"], stops, finish)
    )
    assert (joined([said for said, _, _ in steps]), last.id, ending) == expected


FRAGMENTS = [*MARKERS, *'{}[]"\\;, \nf😀<', "<tool", "END", written(*G), written(*F, "parameters"), tagged(*F), "{}"]
fragments = st.lists(st.sampled_from([*FRAGMENTS, *(text for _, text, _ in TURNS if len(text) < 999)]), max_size=8)
forms = st.builds(
    replace,
    st.sampled_from([HERMES, LLAMA, LIST, NAMED]),
    thinking=st.sampled_from(Thinking),
    parallel=st.booleans(),
    formatted=st.booleans(),
)


async def deliver(steps, read_after):
    """Through a Reply, whose client reads only after those tokens; with none, it asked for the whole reply."""
    reply, deltas = Reply(0), []
    updates = reply.updates(streaming=bool(read_after))
    for count, step in enumerate(steps):
        reply.add(0, *step)
        if count in read_after:
            deltas += (await anext(updates))[0]
    reply.end(None)
    deltas += [delta async for update, _ in updates for delta in update]
    calls = [(call.number, call.name, call.arguments) for delta in deltas for call in delta.calls]
    text, reasoning = "".join(t for delta in deltas for t in delta.texts), "".join(d.reasoning for d in deltas)
    return text, reasoning, calls, deltas[-1].finish


@settings(max_examples=600, deadline=None, derandomize=True)
@given(forms, fragments, st.data())
def test_however_a_turn_is_split_into_tokens_and_messages_the_stream_equals_the_whole_reply(form, parts, data):
    turn = "".join(parts).encode()
    cuts = data.draw(st.sets(st.integers(0, len(turn))) | st.just(set(range(len(turn)))))
    tokens = [turn[start:end] for start, end in pairwise(sorted(cuts | {0, len(turn)}))]
    # Which calls precede a stop string within one token is not told apart, so those turns have no calls.
    stops = data.draw(st.sampled_from([[], ["END"]]))
    form = replace(form, dialect=None) if stops else form
    read_after = data.draw(st.sets(st.integers(0, len(tokens)), min_size=1) | st.just(set(range(len(tokens) + 1))))
    streamed = asyncio.run(deliver(choice_of(form, tokens, stops), read_after))
    assert streamed == asyncio.run(deliver(choice_of(form, [turn], stops), set()))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(forms, fragments)
def test_a_turn_without_a_call_loses_no_text(form, parts):
    form = replace(form, thinking=Thinking.NO, tool_names=frozenset(["other"]))
    assert read(form, parts) == ("", "".join(parts), [])
