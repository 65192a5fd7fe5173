"""Mooncake's traces: objects of timestamp, input_length, output_length and hash_ids."""

from collections.abc import Iterator

from baton_bench.work.request import Request
from baton_bench.work.traces.blocks import prompt_of
from baton_bench.work.traces.lines import Entry, on_line
from baton_bench.work.traces.objects import Fields

BLOCK_TOKENS = 512


def read_mooncake(objects: Iterator[Fields], seed: int) -> Iterator[Entry]:
    for index, fields in enumerate(objects):
        with on_line(fields.line):
            request = Request(
                fields.number("timestamp") / 1000,
                prompt_of(max(1, fields.whole("input_length")), fields.ids("hash_ids"), BLOCK_TOKENS, seed, index),
                max(1, fields.whole("output_length")),
            )
        yield Entry(fields.line, request)
