import gzip
import hashlib
import json
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baton_bench.work.load import load_workload
from baton_bench.work.request import WorkError
from baton_bench.work.settings import WorkSettings
from baton_bench.work.traces import trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TIMES = ["2023-11-16 23:59:58.5000000", "2023-11-16 23:59:59.7500000", "2023-11-17 00:00:01.0000000"]
AZURE = f"{HEADER}{TIMES[0]},374,44\n{TIMES[1]},1313,109\n{TIMES[2]},2000,55\n"
ROWS = [
    {"timestamp": 500, "input_length": 1100, "output_length": 40, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1500, "output_length": 10, "hash_ids": [0, 1, 3]},
    {"timestamp": 4500, "input_length": 600, "output_length": 20, "hash_ids": [0, 4]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in ROWS)
RECORDING = (Path(__file__).parent / "recording-v1.jsonl").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content, **chosen):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_workload(WorkSettings(trace=str(path), **chosen))

    return load


@pytest.fixture
def read(load):
    return lambda content, **chosen: list(load(content, **chosen).requests())


def shapes(requests):
    return [(request.due_s, request.prompt_tokens, request.output_tokens) for request in requests]


def with_times(*times, column="TIMESTAMP"):
    text = AZURE.replace("TIMESTAMP", column)
    for old, new in zip(TIMES, times, strict=True):
        text = text.replace(old, new)
    return text


def test_azure(load):
    workload = load(AZURE)
    assert shapes(workload.requests()) == [(0, 374, 44), (1.25, 1313, 109), (2.5, 2000, 55)]
    assert len({request.prompt[0].seed for request in workload.requests()}) == 3
    assert workload.trace_sha256 == hashlib.sha256(AZURE.encode()).hexdigest()


@pytest.mark.parametrize(("scale", "block"), [(1, 512), (0.125, 64), (3, 1536)])
def test_mooncake_keeps_its_shared_blocks(read, scale, block):
    first, second, third = (request.prompt for request in read(MOONCAKE, prompt_scale=scale))
    assert first[:2] == second[:2] != third[:2]
    assert first[0] == third[0]
    assert first[2].seed != second[2].seed
    assert [segment.tokens for segment in third] == [block, 88 * scale]


def test_the_recording_of_version_1(read):
    requests = read(RECORDING)
    assert shapes(requests) == [(0, 1350, 1100), (0, 1350, 1100), (0.25, 40, 128), (0.5, 12, 64), (1, 16, 32)]
    assert [request.cancel_after_tokens for request in requests] == [None, None, 9, None, None]
    assert [request.cancel_after_s for request in requests] == [None, None, None, 0.25, None]
    assert [request.priority for request in requests] == [-1, -1, 0, 5, 0]
    assert requests[0].prompt == requests[1].prompt
    assert requests[0].prompt[0] == requests[2].prompt[0]
    assert requests[0].prompt[1] != requests[2].prompt[1]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, [(0, 1100, 40), (1, 1500, 10), (4, 600, 20)]),
        ({"time_scale": 0.5, "output_scale": 0.1}, [(0, 1100, 4), (0.5, 1500, 1), (2, 600, 2)]),
        ({"request_rate": 2, "max_prompt_tokens": 700}, [(0, 700, 40), (0.25, 700, 10), (1, 600, 20)]),
        ({"request_rate": 2, "num_prompts": 2}, [(0, 1100, 40), (0.5, 1500, 10)]),
        ({"max_concurrency": 2}, [(0, 1100, 40), (0, 1500, 10), (0, 600, 20)]),
    ],
)
def test_scaling(read, chosen, expected):
    assert shapes(read(MOONCAKE, **chosen)) == expected


SAVES = {
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "a title in a code page": lambda text: f"Mesures de l'été\n\n{text}".encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "comments and gaps": lambda text: text.replace("\n", "\n\n# it's \"odd\n  "),
    "fenced": lambda text: f"```\n{text}```",
    "sorted backwards": lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("clean", [AZURE, MOONCAKE, RECORDING], ids=["azure", "mooncake", "recording"])
def test_a_saved_file_reads_like_a_clean_one(read, clean, save):
    assert shapes(read(SAVES[save](clean))) == shapes(read(clean))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("1313", "1.313").replace("2000", "2.000"),
        AZURE.replace(",", "\t").replace("1313", "1\u202f313").replace("2000", "2E+03").replace("374", "374,00"),
        AZURE.replace("1313", '"1,313"').replace("2000", '"2,000.00"').replace("\n", ",,\n") + ",,,,\nTotal,3687,208",
        AZURE.replace(HEADER, " Time Stamp , context_tokens,GENERATED TOKENS,note\nUTC,tokens,tokens\n"),
        AZURE.replace("109\n", f"109\n\ufeff{HEADER}"),
        "\n".join(",".join(line.split(",")[::-1]) for line in AZURE.splitlines()),
        with_times("59:58.5", "59:59.75", "00:01.0"),
        with_times("23:59:58.5", "23:59:59.75", "0:00:01"),
        with_times("11/16/2023 11:59:58.5 PM", "11/16/2023 11:59:59.75 PM", "11/17/2023 12:00:01 AM"),
        with_times("16.11.23 23:59:58.5", "16-Nov-23 23:59:59.75", '"November 17, 2023 00:00:01"'),
        with_times("01/02/2024 10:00:00", "01/02/2024 10:00:01.25", "01/02/2024 10:00:02.5"),
        with_times("2023-11-16T23:59:58.5Z", "2023-11-17 00:59:59.75+01:00", "2023-11-16 18:30:01-0530"),
        with_times("1700179198.5", "1700179199.75", "1700179201"),
        with_times("45246.50000000000", "45246.500014467593", "45246.500028935185"),
        with_times("0", "1250", "2500", column="timestamp (ms)"),
    ],
)
def test_a_table_from_a_spreadsheet(read, text):
    assert shapes(read(text)) == [pytest.approx(shape, abs=2e-6) for shape in shapes(read(AZURE))]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        MOONCAKE.replace("}", ",}, // a note"),
        MOONCAKE.replace("]}", "],\n}"),
        MOONCAKE.replace("1100", '"1100"').replace("1500", "1.5e3").replace("[0, 4]", '[0.0, "4"]'),
        MOONCAKE.replace('"timestamp"', '"note": "a, } # b", "Timestamp"'),
        MOONCAKE.replace('"', "\u201d"),
        "".join('"' + line.replace('"', '""') + '"\n' for line in MOONCAKE.splitlines()),
        re.sub(r'[^,\n]*"[^,\n]*', lambda cell: '"' + cell[0].replace('"', '""') + '"', MOONCAKE).replace("\n", ",,\n"),
    ],
)
def test_objects_edited_by_hand(read, text):
    assert read(text) == read(MOONCAKE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            AZURE.replace(",", ";").replace("2000", "2.000"),
            "line 4: ContextTokens is '2.000', which may mean 2 or 2000",
        ),
        (AZURE.replace("1313", "1,313"), "line 3: has 4 cells, but the header has 3"),
        (AZURE.replace("374", "37.4"), "line 2: ContextTokens is '37.4'"),
        (AZURE.replace("374", "-374"), "line 2: ContextTokens is '-374'"),
        (AZURE.replace(",109", ""), "line 3: GeneratedTokens is empty"),
        (AZURE.replace("374", '"374'), "line 2: a quote is misplaced or never closed"),
        (AZURE.replace("374", "\x1b[2J"), r"line 2: ContextTokens is '\x1b[2J'"),
        (AZURE.replace(TIMES[1], "#######"), "line 3: the time '#######'"),
        (AZURE.replace(",GeneratedTokens", ""), "line 1: the header has 0 columns named GeneratedTokens"),
        (AZURE.removeprefix(HEADER), "line 1: '2023-11-16 23:59:58.5000000,374,44' starts no known trace"),
        (with_times(*["11/16/2023 23:59"] * 3), "line 2: the time '11/16/2023 23:59' has lost its seconds"),
        (with_times("01:00.0", "02:00.0", "40:00.0"), "line 4: the time '40:00.0' has lost its hour"),
        (with_times(*["1/2/2024 23:59:59"] * 2, "2/2/2024 0:00:01"), "line 4: the time '2/2/2024 0:00:01' may have"),
        (with_times(TIMES[0], TIMES[1] + "Z", TIMES[2]), "is a date with a zone, but the first is a date without"),
        (with_times("0", "1250", "2500"), "line 2: the time '0' has no unit"),
        (MOONCAKE[:-20], "line 3: "),
        (MOONCAKE.replace("3]}", "3]"), "line 2: is not valid JSON"),
        (MOONCAKE.replace("600", "6"), "line 3: has 2 ids of blocks of 512 tokens, too many for a prompt of 6"),
        (MOONCAKE.replace("4500", "NaN"), "line 3: timestamp is nan"),
        (MOONCAKE.replace("40,", "true,"), "line 1: output_length is True"),
        (MOONCAKE.replace("40,", '40, "output_length": 41,'), "line 1: 'output_length' is there twice"),
        (MOONCAKE.replace("[0, 4]", '"0 4"'), "line 3: hash_ids is '0 4'"),
        (MOONCAKE.replace("[0, 4]", "[" * 100_000), "line 3: has a number too long, or lists nested too deeply"),
        (RECORDING.replace('trace": 1', 'trace": 2'), "line 1: the recording has version 2"),
        (RECORDING.replace('"outcome": "ok", ', ""), "line 5: outcome is missing"),
        (RECORDING.replace("785000.0}", "785", 1), "line 2: is not valid JSON"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (gzip.compress(AZURE.encode())[:-12], "cannot be read"),
        (HEADER, "holds no requests"),
        ("", "holds no requests"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_a_message_names_the_line_and_the_cause(load, tmp_path, content, message):
    with pytest.raises(WorkError) as caught:
        load(content)
    assert str(caught.value).startswith(f"{tmp_path / 'trace'}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "cut", ["{", RECORDING.splitlines()[1][:9], RECORDING.splitlines()[1][:-5], "\0" * 99], ids=len
)
@pytest.mark.parametrize("after", ["", "\n" + RECORDING], ids=["last", "before a restart"])
def test_a_line_that_a_crash_cut_short_is_left_out_with_a_warning(load, cut, after):
    whole = load(RECORDING + after)
    requests = list(whole.requests())
    crashed = load(RECORDING + cut + after)
    assert list(crashed.requests()) == requests
    assert whole.warnings == ()
    assert crashed.warnings == ("The trace's line 6 was cut short, as by a crash, and is left out.",)


@pytest.mark.parametrize(("name", "message"), [("missing", "No such file"), ("", "is a folder")])
def test_a_path_without_a_file(tmp_path, name, message):
    with pytest.raises(WorkError, match=message):
        load_workload(WorkSettings(trace=str(tmp_path / name)))


def test_requests_that_arrive_at_once_have_no_rate(load):
    with pytest.raises(WorkError, match="all arrive at once"):
        load(MOONCAKE.replace('"timestamp": 1500', '"timestamp": 500'), num_prompts=2, request_rate=1)


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([AZURE, MOONCAKE, RECORDING]), st.data())
def test_any_slip_of_the_hand_is_read_or_explained(load, clean, data):
    start = data.draw(st.integers(0, len(clean)))
    slip = data.draw(st.text(',;:."{}[]\n\0e9-/# ', max_size=3))
    try:
        workload = load(clean[:start] + slip + clean[start + data.draw(st.integers(0, 3)) :])
    except WorkError as error:
        message = str(error)
        assert ": line " in message
    else:
        assert workload.count >= 2


def recorded(arrival_ms, oldest_open_ms):
    line = {"arrival_ms": arrival_ms, "prompt_tokens": 5, "output_tokens": 5, "outcome": "ok"}
    return json.dumps(line | {"oldest_open_ms": oldest_open_ms}) + "\n"


def test_a_recorded_request_may_outlast_any_number_of_others(read, monkeypatch):
    monkeypatch.setattr(trace, "REORDER_LINES", 3)
    requests = read("".join(recorded(1000 * second, 0) for second in [*range(1, 20), 0]))
    assert [request.due_s for request in requests] == list(range(20))
    with pytest.raises(WorkError, match=r"line 20: is earlier than over 3 lines above it"):
        read("".join(recorded(1000 * second, 1000 * second) for second in [*range(1, 20), 0]))


@pytest.mark.parametrize(
    ("header", "line"),
    [(HEADER, f"{TIMES[0]},374,44\n"), ("", json.dumps(ROWS[0]) + "\n"), ("", recorded(0, 0))],
    ids=["azure", "mooncake", "recording"],
)
def test_memory_does_not_grow_with_the_trace(tmp_path, monkeypatch, header, line):
    monkeypatch.setattr(trace, "REORDER_LINES", 10)

    def peak_bytes(lines, wanted):
        path = tmp_path / "trace"
        path.write_text(header + line * lines)
        tracemalloc.start()
        try:
            workload = load_workload(WorkSettings(trace=str(path), num_prompts=wanted))
            assert sum(1 for _ in workload.requests()) == wanted
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(50_000, 20) < 1.2 * peak_bytes(50, 20)
