"""Model folders without weights, whose templates and tokens write calls and reasoning as each family's do."""

from tokenizers import AddedToken, Tokenizer

from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.model import load_model
from tests.support.pieces import TEMPLATE, write_model

_NINE = "{% macro nine(id) %}{{ id if id | length == 9 else raise_exception('Ids have 9 characters') }}{% endmacro %}"
_MISTRAL = (
    _NINE + "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.tool_calls %}CALLS</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ nine(m.tool_call_id) }} {{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
_HERMES = (
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }} {{ m.name }}\n"
    "{% if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}"
    "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant{{ note }}\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if begin_thinking %}<think>\n{% endif %}"
)
_LLAMA = (
    "{{ bos_token }}{% if tools is not none %}{{ tools | tojson }}{% endif %}{% for m in messages %}[INST]"
    "{% if 'tool_calls' not in m %}{{ m.content }}"
    "{% elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}"
    "{% else %}{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% endif %}</s>{% endfor %}"
)
_LISTED = "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=nine(c.id)) | tojson }}{% endfor %}]"
_NAMED = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ nine(c.id) }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
_TWO_TEMPLATES = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": _HERMES}]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "</think>"]

# The template, the control tokens, and the added tokens that are not marked as special.
FAMILIES = {
    "qwen": (_HERMES, [], _TAGS),
    "hermes": (_TWO_TEMPLATES, _TAGS[:2], ["</think>"]),
    "llama": (_LLAMA, ["<|python_tag|>"], []),
    "mistral-list": (_MISTRAL.replace("CALLS", _LISTED), ["[TOOL_CALLS]", "[TOOL_RESULTS]"], []),
    "mistral-named": (_MISTRAL.replace("CALLS", _NAMED), ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]"], []),
    "toolless": (TEMPLATE, [], []),
    "foreign": (_MISTRAL.replace("CALLS", "<function={{ m.tool_calls[0].function.name }}>"), [], []),
}


def write_family(folder, family):
    template, controls, added = FAMILIES[family]
    path = str(write_model(folder, template=template) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in controls])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in added])
    tokenizer.save(path)
    return folder


def load_family(folder, family):
    return load_model(ModelSettings(str(write_family(folder, family))), SchedulerSettings())
