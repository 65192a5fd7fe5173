"""The limits on a body, which hold before it is parsed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_scheduler.http_front.body import MAX_COSTLY_VALUES, MAX_DEPTH, MAX_VALUES, Shape
from baton_scheduler.limits import MAX_REQUEST_BYTES
from tests.support.standins import wait_until
from tests.support.web import TEXT, response_on


def with_metadata(text):
    return b'{"prompt": "hello", "metadata": %b}' % text


def of_size(size):
    return with_metadata(b'"%b"' % (b"a" * (size - len(with_metadata(b'""')))))


def nested(depth):
    return with_metadata(b"[" * (depth - 1) + b"]" * (depth - 1))


ACCEPTED = {
    "the largest": lambda: of_size(MAX_REQUEST_BYTES),
    "the deepest": lambda: nested(MAX_DEPTH),
    "a million ids": lambda: with_metadata(b"[%b1]" % (b"151000," * 2**20)),
    "brackets and digits in text": lambda: with_metadata(json.dumps('[{\\",1' * 2**19 + "1" * 1000).encode()),
    "a byte order mark": lambda: b"\xef\xbb\xbf" + with_metadata(b"1"),
}
REFUSED = {
    "levels deep": lambda: nested(MAX_DEPTH + 1),
    f"{MAX_VALUES} values": lambda: with_metadata(b"[%b1]" % (b"1," * MAX_VALUES)),
    "arrays and objects": lambda: with_metadata(b"[%b1]" % (b"[]," * MAX_COSTLY_VALUES)),
    "400 characters": lambda: with_metadata(b"9" * 401),
    "must be UTF-8": lambda: with_metadata(b'"\xff"'),
    "line 1 column 1": lambda: b"",
    "not valid JSON": lambda: '{"prompt": "hello"}'.encode("utf-16-le"),
    "a JSON object": lambda: b"[]",
}


@pytest.mark.parametrize("kind", ACCEPTED)
def test_a_body_within_the_limits_is_served(web, worker, kind):
    call = web.submit(TEXT, ACCEPTED[kind]())
    worker.answer([7])
    assert call.result().status_code == 200


@pytest.mark.parametrize("words", REFUSED)
def test_a_body_past_a_limit_or_malformed_is_refused(web, words):
    response = web.ask(TEXT, REFUSED[words]())
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("size", [1, 2**16])
def test_a_body_of_many_chunks_or_lines_arrives_whole(web, worker, size):
    ids = [index % 500 for index in range(4000)]
    body = json.dumps({"prompt": ids}, indent=0).encode() + b"\n" * 4 * size
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
    with web.connect(TEXT, chunks, {"transfer-encoding": "chunked"}):
        assert worker.order("decode").record.prompt_ids == ids
    worker.order("cancel")  # the connection is being read again


def test_broken_framing_is_answered_once(web, caplog):
    with web.connect("/nowhere", b"zz\r\n", {"transfer-encoding": "chunked"}) as connection:
        response = response_on(connection)
        assert (response.status, json.load(response)["error"]["code"]) == (400, "invalid_request")
    with web.connect("/nowhere", b"", {"transfer-encoding": "chunked"}) as connection:
        with response_on(connection) as response:
            assert json.load(response)["error"]["code"] == "unknown_route"
        connection.sendall(b"zz\r\n")
        assert connection.recv(1) == b""
    web.get("/status")  # by now the routes have run
    assert "ERROR" not in [record.levelname for record in caplog.records]


def test_each_body_may_have_only_so_many_chunks(web, monkeypatch):
    monkeypatch.setattr("baton_scheduler.http_front.connection.MAX_CHUNKS", 3)
    for _ in range(2):  # on one connection
        assert "JSON object" in web.post(TEXT, content=iter([b"[", b"1", b"]"])).json()["error"]["message"]
    with web.connect(TEXT, b"1\r\n \r\n" * 4, {"transfer-encoding": "chunked"}) as connection:
        assert "more than 3 chunks" in json.load(response_on(connection))["error"]["message"]


def test_a_compressed_body_is_refused_as_such(web):
    assert "compressed" in web.ask(TEXT, b"\x1f\x8b", {"content-encoding": "gzip"}).json()["error"]["message"]


def test_too_large_a_body_is_refused_unread(web):
    with web.connect(TEXT, b"", {"content-length": MAX_REQUEST_BYTES + 1}) as connection:
        assert response_on(connection).status == 413


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_all_of_too_large_a_body_still_gets_the_refusal(web, chunked):
    body = of_size(MAX_REQUEST_BYTES + 1)
    response = web.post(TEXT, content=iter([body, b" " * 2**22]) if chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


def test_a_body_that_stops_coming_is_given_up(web, monkeypatch):
    monkeypatch.setattr("baton_scheduler.http_front.body.SILENCE_S", 0.01)
    with web.connect(TEXT, b"{", {"content-length": 2}) as connection:
        assert response_on(connection).status == 408


def test_large_bodies_share_a_bounded_room_that_small_ones_do_not_need(web, monkeypatch):
    monkeypatch.setattr("baton_scheduler.http_front.body.MAX_HELD_BYTES", 2**17)
    no_worker, overloaded = 503, 429
    with web.connect(TEXT, b" " * 2**14, {"content-length": 2**20}):
        wait_until(lambda: web.ask(TEXT, of_size(2**17)).status_code == overloaded)
        assert web.ask(TEXT, of_size(2**10)).status_code == no_worker
    wait_until(lambda: web.ask(TEXT, of_size(2**17)).status_code == no_worker)


def measure(value):
    """The depth, the commas and the costly values."""
    if not isinstance(value, list | dict):
        return 0, 0, int(isinstance(value, str))
    inner = [measure(each) for each in ([*value, *value.values()] if isinstance(value, dict) else value)]
    depths, commas, costly = zip((0, 0, 0), *inner, strict=True)
    return 1 + max(depths), max(len(value) - 1, 0) + sum(commas), 1 + sum(costly)


texts = st.text('\\"[]{},.e1é', max_size=6)
values = st.recursive(
    texts | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
)


@settings(derandomize=True, deadline=None)
@given(values, st.integers(1, 9))
def test_the_shape_is_that_of_the_parsed_value_wherever_the_text_is_cut(value, size):
    data, shape = json.dumps(value).encode(), Shape()
    for start in range(0, len(data), size):
        shape.add(data[start : start + size])
    assert (shape.deepest, shape.commas, shape.costly) == measure(value)
