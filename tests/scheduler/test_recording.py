"""--record-trace."""

import json
import resource
import signal

import grpc
import pytest

from baton.errors import StartError
from baton_scheduler.recording.file import HEADER, TraceFile
from tests.scheduler.test_fleet import read
from tests.support.metrics import Scrape
from tests.support.standins import running_scheduler, wait_until
from tests.support.web import TEXT, Web

SHARED = list(range(10, 42))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def recording(model, path, **settings):
    return running_scheduler(model, placement="colocate", record_trace=str(path), **settings)


def test_finished_cancelled_and_refused_requests_are_recorded_with_their_shared_prefixes(pieces, tmp_path):
    with recording(pieces, path := tmp_path / "trace", max_queued_requests=1) as fleet, Web(fleet.url) as web:
        worker = fleet.join("decode", max_num_seqs=1)
        first = fleet.stream(token_ids={"ids": SHARED + [5] * 20}, max_tokens=9, metadata=[("x-request-id", "secret")])
        worker.emit(worker.order("decode").record, [7, 8])
        read(first, 2)
        second = fleet.generate(token_ids={"ids": SHARED + [6] * 16}, max_tokens=1, priority=3)
        wait_until(lambda: fleet.status().queued == 1)
        assert web.ask(TEXT, {"prompt": SHARED, "max_tokens": 4, "priority": 3}).status_code == 429
        assert fleet.generate(prompt="a secret", max_tokens=0, priority=3).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        first.cancel()
        worker.order("cancel")
        worker.answer([7])
        second.result()
        assert fleet.generate(prompt="a secret", max_tokens=0).code() == grpc.StatusCode.INVALID_ARGUMENT

    header, *lines = lines_of(path)
    assert (header, "secret" in path.read_text()) == (HEADER, False)
    assert all(later["arrival_ms"] >= line["oldest_open_ms"] for i, line in enumerate(lines) for later in lines[i:])
    lines.sort(key=lambda line: line["arrival_ms"])
    facts = [
        [line[k] for k in ("outcome", "prompt_tokens", "max_tokens", "output_tokens", "priority")] for line in lines
    ]
    assert facts == [["cancelled", 52, 9, 2, 0], ["ok", 48, 1, 1, 3], ["rejected", 32, 4, 0, 3]]
    cancelled, finished, refused = (line["block_ids"] for line in lines)
    assert cancelled[:2] == finished[:2] == refused
    assert len({*cancelled, *finished}) == 4


def test_a_restart_adds_to_the_recording_under_a_new_secret(pieces, tmp_path):
    path = tmp_path / "trace"
    for _ in range(2):
        with recording(pieces, path) as fleet:
            assert fleet.generate(token_ids={"ids": SHARED}).code() == grpc.StatusCode.UNAVAILABLE
        path.write_text(path.read_text().rstrip())  # as an editor may
    header, before, header_again, after = lines_of(path)
    assert header == header_again == HEADER
    assert len({*before["block_ids"], *after["block_ids"]}) == 4


def test_a_file_that_cannot_take_a_recording_is_refused_and_left_alone(tmp_path):
    (notes := tmp_path / "notes").write_text("Keep me")
    (newer := tmp_path / "newer").write_text('{"baton_trace": 2}\n')
    busy = TraceFile(str(tmp_path / "busy"))
    causes = {
        notes: "is no recording",
        newer: "is no recording",
        busy.path: "Another scheduler",
        tmp_path: "Is a directory",
        tmp_path / "no" / "folder": "No such file",
    }
    for path, cause in causes.items():
        with pytest.raises(StartError, match=f"{cause}.*--record-trace"):
            TraceFile(str(path))
    busy.close()
    assert notes.read_text() == "Keep me"


def test_a_full_disk_costs_whole_lines_and_no_request(pieces, tmp_path):
    def serve():
        call = fleet.generate()
        worker.answer([7])
        assert call.result().choices[0].token_ids == [7]

    # The limit holds for every file of the process, so this one is made far larger than they are.
    (path := tmp_path / "trace").write_text(json.dumps(HEADER) + "\n")
    with path.open("r+b") as file:
        file.seek(start := 2**30)
        file.write(b"\n")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with recording(pieces, path) as fleet:
        worker = fleet.join("decode")
        resource.setrlimit(resource.RLIMIT_FSIZE, (start + 60, limits[1]))
        try:
            serve()
            wait_until(lambda: Scrape(fleet.url).sum("baton:unrecorded_requests_total", cause="write_error") == 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        serve()
    with path.open("rb") as file:
        file.seek(start + 1)
        header, line = map(json.loads, file)
    path.unlink()
    assert (header, line["outcome"]) == (HEADER, "ok")
