"""Tools in the prompt, and calls under a grammar, in each family's dialect."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from baton.core.request import Finish
from baton.grammar.matcher import compile_grammar, index_tokens, next_mask
from baton_scheduler.asked import (
    Asked,
    AskedCall,
    AskedChat,
    AskedFormat,
    AskedInput,
    AskedMessage,
    AskedSampling,
    AskedTool,
    NamedTool,
)
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_TOOLS
from baton_scheduler.text.dialects import Dialect, Thinking
from baton_scheduler.text.output import ChoiceText
from baton_scheduler.validation import validate
from tests.support.schemas import SCHEMAS, check, closed

DIALECTS = {
    "qwen": Dialect.HERMES,
    "hermes": Dialect.HERMES,
    "llama": Dialect.LLAMA,
    "mistral-list": Dialect.MISTRAL_LIST,
    "mistral-named": Dialect.MISTRAL_NAMED,
    "toolless": Dialect.HERMES,
}
every_family = pytest.mark.parametrize("family", DIALECTS)

PARAMETERS = {"get": SCHEMAS[0], "get_all": closed(), "walk": SCHEMAS[6]}
TOOLS = [AskedTool(name, f"Does {name}.", schema if name != "get_all" else None) for name, schema in PARAMETERS.items()]
STRICT = [replace(tool, strict=True) for tool in TOOLS]
QUESTION = AskedMessage("user", "hello")
BYTES = index_tokens([bytes([byte]) for byte in range(256)] + [b""] * 256, [256])


def ask(messages=(QUESTION,), tools=TOOLS, answer=None, **chat):
    return Asked(AskedInput(chat=AskedChat(messages, tools, **chat)), response_format=answer or AskedFormat())


def round_trip(word="word", ids=("call_first", "abcDEF123")):
    calls = [AskedCall(id, "get", json.dumps({f"key{i}{word}": [f"value{i}{word}"]})) for i, id in enumerate(ids)]
    results = [AskedMessage("tool", f"result{i}{word}", tool_call_id=id) for i, id in enumerate(ids)]
    return [AskedMessage("user", word, name=word), AskedMessage("assistant", "", calls, reasoning=word), *results]


def prompt_of(model, asked):
    return b"".join(map(model.token_label, validate(asked, model, None).prompt_ids)).decode()


@every_family
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["with tools", "without"])
def test_the_model_sees_tools_calls_and_results(model_of, family, tools):
    model = model_of(family)
    prompt = prompt_of(model, ask(round_trip(), tools))
    assert model.encoder.template.dialect is DIALECTS[family]
    assert all(f'{{"key{i}word": ["value{i}word"]}}' in prompt and f"result{i}word" in prompt for i in (0, 1))
    assert [tool.description in prompt for tool in TOOLS] == [bool(tools)] * 3


def test_each_of_llamas_calls_is_followed_by_its_result(model_of):
    question, calls, first, second = round_trip()
    prompt = prompt_of(model_of("llama"), ask([question, calls, second, first]))
    assert prompt.index("value0") < prompt.index("result0") < prompt.index("value1") < prompt.index("result1")


def test_a_foreign_id_is_shortened_alike_in_call_and_result(model_of):
    prompt = prompt_of(model_of("mistral-named"), ask(round_trip()))
    ids = [part[:9] for part in prompt.split("[CALL_ID]")[1:]]
    assert ids == [part[:9] for part in prompt.split("[TOOL_RESULTS]")[1:]]
    assert ids[1] == "abcDEF123"


@every_family
def test_users_text_stays_text_wherever_it_stands(model_of, family):
    model = model_of(family)
    controls = {id: name.decode() for id, name in model.control_names.items() if b"think" not in name}

    def request(word):
        tools = [AskedTool("get", word, {"type": "object", "properties": {word: {"description": word}}})]
        return ask(round_trip(word, ("a" + word, "b")), tools, chat_template_kwargs={"note": word})

    def controls_in(asked):
        return [id for id in validate(asked, model, None).prompt_ids if id in controls]

    forged = "".join(controls.values())
    assert controls_in(request(forged)) == controls_in(request("zebra"))
    assert prompt_of(model, request(forged)).count(forged) == prompt_of(model, request("zebra")).count("zebra") >= 9


def test_a_model_whose_calls_cannot_be_read_refuses_tools_but_not_chats(model_of):
    with pytest.raises(InvalidRequest, match=r"chat\.tools cannot be used.*format of tool calls"):
        validate(ask(), model_of("foreign"), None)
    assert "hello" in prompt_of(model_of("foreign"), ask(tools=[]))


def test_tool_choice_none_shows_no_tools_and_reads_no_calls(model_of):
    model = model_of("llama")
    request = validate(ask(tool_choice="none"), model, None)
    assert (request.prompt_ids, request.form) == (validate(ask(tools=[]), model, None).prompt_ids, None)


@pytest.mark.parametrize("family", [family for family in DIALECTS if family != "toolless"])
def test_tool_choice_none_bars_the_token_that_opens_a_call(model_of, family):
    model = model_of(family)
    opener = model.marker_ids[DIALECTS[family].opener]

    def biases(tool_choice):
        asked = replace(ask(round_trip(), tool_choice=tool_choice), sampling=AskedSampling(logit_bias={7: 1.0}))
        return dict(validate(asked, model, None).sampling.logit_bias)

    assert (biases("auto"), biases("none")) == ({7: 1}, {7: 1, opener: -100})


def test_a_model_without_tool_training_sees_the_tags_of_a_call_only_if_it_may_call(model_of):
    prompts = [prompt_of(model_of("toolless"), ask(round_trip(), tool_choice=mode)) for mode in ("auto", "none")]
    assert [prompt.count("<tool_call>") for prompt in prompts] == [3, 0]


def test_a_developer_is_the_system(model_of):
    assert "<s>system" in prompt_of(model_of("qwen"), ask([AskedMessage("developer", "a")]))


@pytest.mark.parametrize(
    ("variables", "thinking"),
    [({}, Thinking.MAYBE), ({"enable_thinking": False}, Thinking.NO), ({"begin_thinking": True}, Thinking.BEGUN)],
)
def test_the_prompt_decides_whether_the_turn_thinks(model_of, variables, thinking):
    assert validate(ask(chat_template_kwargs=variables), model_of("qwen"), None).form.thinking is thinking


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def calling(*calls):
    return {"messages": [AskedMessage("assistant", tool_calls=calls)]}


REFUSALS = [
    ({"tools": [AskedTool(f"t{i}") for i in range(513)]}, "chat.tools has 513"),
    ({"tools": [AskedTool("a", "a" * 300_000), AskedTool("b", "b" * 300_000)]}, "chat.tools has 6000"),
    ({"tools": [AskedTool("a b")]}, "chat.tools[0].name is"),
    ({"tools": [AskedTool("a"), AskedTool("a")]}, "chat.tools[1].name is 'a', and so"),
    ({"tools": [AskedTool("a", "\ud83d")]}, "chat.tools[0].description has half"),
    ({"tools": [AskedTool("a", parameters="{")]}, "chat.tools[0].parameters must be JSON"),
    ({"tools": [AskedTool("a", parameters={"type": "array"})]}, "chat.tools[0].parameters must describe an object"),
    ({"tools": [AskedTool("a", parameters={"not": {}}, strict=True)]}, "chat.tools[0].parameters cannot be enforced"),
    ({"tools": [], "tool_choice": "required"}, "chat.tool_choice requires"),
    ({"tool_choice": NamedTool("other")}, "chat.tool_choice names 'other'"),
    ({"messages": [AskedMessage("tool", "4")]}, "chat.messages[0].tool_call_id is missing"),
    ({"messages": [replace(round_trip()[1], role="user")]}, "chat.messages[0].tool_calls is for the role assistant"),
    (calling(AskedCall("", "f", "{}")), "chat.messages[0].tool_calls[0].id is missing"),
    (calling(AskedCall("a", "f", "[]")), "chat.messages[0].tool_calls[0].arguments must be a JSON object"),
    (calling(AskedCall("a", "f", r'{"a": "\ud83d"}')), "chat.messages[0].tool_calls[0].arguments has half"),
    (calling(AskedCall("a", "f", nested(65))), "chat.messages[0].tool_calls[0].arguments is nested"),
    (calling(*[AskedCall("a", "f", "")] * 8193), "chat.messages have more than the 8192"),
    ({"chat_template_kwargs": '{"a": NaN}'}, "chat.chat_template_kwargs has NaN"),
    ({"chat_template_kwargs": nested(20_000)}, "chat.chat_template_kwargs is nested"),
    ({"chat_template_kwargs": {"a": [0] * 200_000}}, "chat has more than the 131072 JSON values"),
    *(
        ({"chat_template_kwargs": {name: "a"}}, f"chat.chat_template_kwargs sets {name}")
        for name in ("chat_template", "tokenize", "messages", "tools", "eos_token", "self")
    ),
]


@pytest.mark.parametrize(("chat", "beginning"), REFUSALS, ids=[beginning for _, beginning in REFUSALS])
def test_a_refusal_names_the_field_and_the_cause(model_of, chat, beginning):
    with pytest.raises(InvalidRequest) as refusal:
        validate(ask(**chat), model_of("qwen"), None)
    assert str(refusal.value).startswith(beginning)
    assert refusal.value.field == beginning.split()[0]


def test_a_tool_that_nothing_is_held_to_may_have_any_schema(model_of):
    request = validate(ask(tools=[AskedTool("a", parameters=nested(64))]), model_of("qwen"), None)
    assert request.grammar is None


def random_turns(model, asked, count=25):
    """The reasoning, text, calls and finish of turns that pick at random among the tokens that the grammar allows."""
    request, chance = validate(asked, model, None), random.Random(0)
    start = compile_grammar(index_tokens(model.vocabulary, sorted(model.end_token_ids)), request.grammar.text)
    # Free text would otherwise hardly ever end, or lead to a call.
    favoured = {*model.end_token_ids, *model.marker_ids.values()}
    for _ in range(count):
        matcher, choice, parts, finish = start.deep_copy(), ChoiceText(model.token_bytes, (), request.form), [], None
        while not finish:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(next_mask(matcher), np.uint8), bitorder="little"))
            [id] = chance.choices(allowed.tolist(), [len(allowed) / 5 if id in favoured else 1 for id in allowed])
            said, finish = choice.add(id, Finish.STOP if id in model.end_token_ids else None)
            parts.append(said)
            matcher.consume_token(id)
        calls = [call for part in parts for call in part.calls]
        for call in calls:
            check(call.arguments, PARAMETERS.get(call.name, closed()))
        assert finish is (Finish.TOOL_CALLS if calls else Finish.STOP)
        yield "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


@every_family
def test_required_calls_are_held_to_their_schemas(model_of, family):
    turns = list(random_turns(model_of(family), ask(tool_choice="required"), 60))
    assert all(calls and not text for _, text, calls in turns)
    assert {call.name for _, _, calls in turns for call in calls} == set(PARAMETERS)
    assert max(len(calls) for _, _, calls in turns) > 1


@every_family
@pytest.mark.parametrize(
    ("chat", "names"),
    [({"tool_choice": NamedTool("get")}, {"get"}), ({"tool_choice": "required", "parallel_tool_calls": False}, None)],
)
def test_a_named_or_a_single_call(model_of, family, chat, names):
    turns = list(random_turns(model_of(family), ask(**chat)))
    assert all(len(calls) == 1 and not text for _, text, calls in turns)
    assert {calls[0].name for _, _, calls in turns} == (names or set(PARAMETERS))


@every_family
def test_with_a_format_the_model_either_calls_or_answers(model_of, family):
    turns = list(random_turns(model_of(family), ask(tools=STRICT, answer=AskedFormat(json_schema=SCHEMAS[0]))))
    assert {(bool(text), bool(calls)) for _, text, calls in turns} == {(True, False), (False, True)}
    for _, text, calls in turns:
        if not calls:
            check(text, SCHEMAS[0])


@pytest.mark.parametrize("family", [family for family in DIALECTS if family != "toolless"])
def test_strict_tools_are_held_while_text_stays_free(model_of, family):
    turns = list(random_turns(model_of(family), ask(tools=STRICT), 40))
    assert any(calls for _, _, calls in turns)
    assert any(text and not calls for _, text, calls in turns)
    assert not any(DIALECTS[family].opener in text for _, text, _ in turns)


@pytest.mark.parametrize("family", ["qwen", "mistral-named"])
def test_the_most_tools_that_are_allowed_can_be_required(model_of, family):
    model = replace(model_of(family), max_model_len=2**17, max_input_tokens=2**17)
    asked = ask(tools=[AskedTool(f"t{i}") for i in range(MAX_TOOLS)], tool_choice="required")
    assert all(calls and not text for _, text, calls in random_turns(model, asked, 3))


def test_a_blank_line_after_a_required_call_ends_the_turn_and_forces_no_other_call(model_of):
    grammar = validate(ask(tool_choice="required"), model_of("toolless"), None).grammar
    call = '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>'

    def may_end(text):
        matcher = compile_grammar(BYTES, grammar.text)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    endings = ["", "\n", "\n\n", f"\n{call}", f"\n{call}\n\n", "\n\n\n", f"\n\n{call}", "\n\nSo"]
    assert [ending for ending in endings if may_end(call + ending)] == endings[:5]


def test_beside_a_strict_tool_the_others_take_any_object(model_of):
    model = model_of("llama")
    grammar = validate(ask(tools=[STRICT[0], TOOLS[2]]), model, None).grammar
    calls = [f'{{"name": "{name}", "parameters": {{"odd": 1}}}}'.encode() for name in ("get", "walk")]
    assert [compile_grammar(BYTES, grammar.text).consume_tokens(list(call)) for call in calls] == [False, True]


@pytest.mark.parametrize(
    ("variables", "thinks"), [({}, True), ({"begin_thinking": True}, True), ({"enable_thinking": False}, False)]
)
def test_a_format_begins_after_the_reasoning(model_of, variables, thinks):
    texts = ["\n yes ", "<b>", "é\x7f"]
    asked = ask(tools=[], answer=AskedFormat(choice=texts), chat_template_kwargs=variables)
    turns = list(random_turns(model_of("qwen"), asked))
    assert {text for _, text, _ in turns} == set(texts)
    assert any(reasoning for reasoning, _, _ in turns) == thinks
