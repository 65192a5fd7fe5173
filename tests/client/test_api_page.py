"""docs/api.md against the code that it describes."""

import re

from baton.core.request import MAX_CHOICES, MAX_TOP_LOGPROBS
from baton_scheduler import errors, limits
from baton_scheduler.grpc_parsing import MAX_FIELDS
from baton_scheduler.reply import MAX_UNREAD
from tests.support.programs import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
# How a row of the table begins, and the constants whose values it gives.
ROWS = {
    "A request's size": ["MAX_REQUEST_BYTES"],
    "Protobuf fields": ["MAX_FIELDS"],
    "Characters of input": ["MAX_CHARS_PER_TOKEN", "MIN_CHAR_LIMIT"],
    "What a chat template": ["MAX_RENDERED_CHARS", "MAX_RENDER_S"],
    "`n`": ["MAX_CHOICES"],
    "`logprobs`": ["MAX_TOP_LOGPROBS"],
    "`stop`": ["MAX_STOPS", "MAX_STOP_CHARS"],
    "`stop_token_ids`": ["MAX_LISTED_TOKENS"],
    "Token ids in `resume`": ["MAX_RESUMED_TOKENS", "MAX_RESUMED_HELD_CHARS"],
    "Chat messages": ["MAX_MESSAGES", "MAX_TOOL_CALLS"],
    "`tools`": ["MAX_TOOLS", "MAX_NAME_CHARS"],
    "Characters of a schema": ["MAX_SCHEMA_CHARS"],
    "Characters of a `regex`": ["MAX_REGEX_CHARS"],
    "Texts of a `choice`": ["MAX_ALTERNATIVES"],
    "Nesting": ["MAX_JSON_DEPTH"],
    "JSON values": ["MAX_JSON_VALUES"],
    "CPU time": ["MAX_COMPILE_S"],
    "Tokens that a client has not read": ["MAX_UNREAD"],
    "Time in which a client": ["MAX_STALL_S"],
}


def test_the_table_of_limits_has_every_limit_at_its_value():
    documented = {}
    for start, names in ROWS.items():
        cell = re.search(rf"^\| {re.escape(start)}[^|]*\|([^|]*)", PAGE, re.MULTILINE)[1]
        figures = re.findall(r"(\d[\d,.]*)( MiB)?", cell)
        for name, (figure, mebibytes) in zip(names, figures, strict=False):
            documented[name] = float(figure.replace(",", "")) * (2**20 if mebibytes else 1)
    enforced = {name: value for name, value in vars(limits).items() if name.isupper()}
    enforced |= {"MAX_CHOICES": MAX_CHOICES, "MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS, "MAX_UNREAD": MAX_UNREAD}
    enforced["MAX_FIELDS"] = MAX_FIELDS
    assert documented == enforced


def test_the_table_of_errors_has_every_reason():
    reasons = {kind.reason for kind in vars(errors).values() if isinstance(kind, type)}
    cells = re.findall(r"^\| `[A-Z_]+` \|([^|]*)", PAGE, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == reasons
