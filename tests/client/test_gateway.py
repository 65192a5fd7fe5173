"""What the clients may meet in a gateway before Baton, and what Baton itself cannot be made to do."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from baton_client import AuthenticationError, BatonError, DeadlineExceededError, OverloadedError, UnavailableError
from baton_client.v1 import inference_pb2 as pb
from baton_client.v1 import inference_pb2_grpc
from tests.support.cluster import free_port
from tests.support.programs import run

HEADER = (("x-baton-request-id", "r"), ("x-baton-trace-id", "t"), ("x-baton-seed", "1"))


class Gateway(inference_pb2_grpc.InferenceServiceServicer):
    """Answers each call with `self.handle(context)`, and notes when it came and what it brought."""

    def __init__(self):
        self.times, self.metadata, self.time_left = [], [], []
        self.handle = lambda _: pb.GenerateResponse(choices=[{"text": "ok"}])
        self.server = grpc.server(ThreadPoolExecutor(2))
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self, self.server)

    def Generate(self, request, context):
        self.times.append(time.monotonic())
        self.metadata.append(dict(context.invocation_metadata()))
        self.time_left.append(context.time_remaining())
        return self.handle(context)

    GenerateStream = Generate

    def listen(self, credentials=None, port=0):
        server, address = self.server, f"127.0.0.1:{port}"
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        server.start()
        return f"127.0.0.1:{port}"


@pytest.fixture
def gateway():
    gateway = Gateway()
    yield gateway
    gateway.server.stop(None).wait()


def refusing(code, *, retry_ms=None, details=None):
    if retry_ms:
        status, hint = status_pb2.Status(), error_details_pb2.RetryInfo()
        hint.retry_delay.FromMilliseconds(retry_ms)
        status.details.add().Pack(hint)
        details = status.SerializeToString()

    def handle(context):
        context.set_trailing_metadata([("grpc-status-details-bin", details)] if details else [])
        context.abort(code, "refused")

    return handle


def test_the_key_and_the_callers_metadata_are_sent(gateway, connect):
    connect(gateway.listen(), api_key="key-1").generate("a", metadata={"X-Request-Id": "mine"})
    assert (gateway.metadata[0]["authorization"], gateway.metadata[0]["x-request-id"]) == ("Bearer key-1", "mine")


def test_a_retry_waits_for_the_hint_and_keeps_the_first_deadline(gateway, connect):
    gateway.handle = refusing(grpc.StatusCode.RESOURCE_EXHAUSTED, retry_ms=1200)
    with pytest.raises(OverloadedError) as refusal:
        connect(gateway.listen(), max_retries=1).generate("a", timeout=20)
    first, second = gateway.times
    assert second - first >= refusal.value.retry_after == 1.2
    assert gateway.time_left[1] < 19.5


def test_no_retry_is_waited_for_that_would_outlast_the_deadline(gateway, connect):
    gateway.handle = refusing(grpc.StatusCode.RESOURCE_EXHAUSTED, retry_ms=1_000_000)
    with pytest.raises(OverloadedError):
        connect(gateway.listen()).generate("a", timeout=900)
    assert len(gateway.times) == 1


@pytest.mark.parametrize(
    ("code", "kind", "calls"),
    [
        (grpc.StatusCode.UNAVAILABLE, UnavailableError, 3),
        (grpc.StatusCode.UNAUTHENTICATED, AuthenticationError, 1),
        (grpc.StatusCode.RESOURCE_EXHAUSTED, BatonError, 1),
        (grpc.StatusCode.INTERNAL, BatonError, 1),
    ],
)
def test_only_passing_failures_are_retried_whatever_their_details(gateway, connect, code, kind, calls):
    gateway.handle = refusing(code, details=b"\xff not a status")
    with pytest.raises(BatonError) as failure:
        connect(gateway.listen()).generate("a")
    assert (type(failure.value), failure.value.code, len(gateway.times)) == (kind, code, calls)


def test_a_server_that_comes_up_late_is_reached(gateway, connect):
    port = free_port()
    client = connect(f"127.0.0.1:{port}", max_retries=8)
    with pytest.raises((UnavailableError, DeadlineExceededError)):
        client.generate("a", timeout=0.2)
    gateway.listen(port=port)
    assert client.generate("a").text == "ok"


def test_timeouts_at_their_extremes(gateway, connect):
    client = connect(gateway.listen())
    assert [client.generate("a", timeout=timeout).text for timeout in (math.inf, 1e18)] == ["ok", "ok"]
    for timeout in (0, -1):
        with pytest.raises(DeadlineExceededError):
            client.generate("a", timeout=timeout)
    assert len(gateway.times) == 2


def test_a_reply_may_pass_grpcs_default_size(gateway, connect):
    gateway.handle = lambda _: pb.GenerateResponse(choices=[{"text": "a" * 5_000_000}])
    assert len(connect(gateway.listen()).generate("a").text) == 5_000_000


@pytest.mark.parametrize(("header", "problem"), [(HEADER, "before its last message"), ((), "without Baton's metadata")])
def test_a_stream_that_is_cut_short_with_ok_does_not_look_whole(gateway, connect, header, problem):
    def handle(context):
        context.send_initial_metadata(header)
        yield pb.GenerateResponse(choices=[{"text": "half"}])

    gateway.handle = handle
    with pytest.raises(BatonError, match=problem), connect(gateway.listen()).stream("a") as stream:
        list(stream)


def test_a_stream_that_breaks_after_its_last_message_is_whole(gateway, connect):
    def handle(context):
        context.send_initial_metadata(HEADER)
        yield pb.GenerateResponse(choices=[{"text": "all"}], usage={})
        context.abort(grpc.StatusCode.UNAVAILABLE, "gone")

    gateway.handle = handle
    with connect(gateway.listen()).stream("a") as stream:
        assert (stream.reply().text, len(gateway.times)) == ("all", 1)


def self_signed(folder, name):
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    subject = ("-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate)
    return key, certificate


@pytest.mark.interop
def test_tls_reaches_only_a_server_that_is_trusted(gateway, connect, tmp_path, monkeypatch):
    key, certificate = self_signed(tmp_path, "baton")
    address = gateway.listen(grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())]))
    for untrusting, problem in ((True, "(?i)certificate"), (False, None)):
        with pytest.raises(UnavailableError, match=problem):
            connect(address, tls=untrusting, api_key="key-1", max_retries=0).generate("a")
    connect(address, tls=grpc.ssl_channel_credentials(certificate.read_bytes()), api_key="key-1").generate("a")
    connect(address, ca_file=certificate, api_key="key-1").generate("a")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    connect(address, tls=True, api_key="key-1").generate("a")
    assert [metadata["authorization"] for metadata in gateway.metadata] == ["Bearer key-1"] * 3


@pytest.mark.interop
def test_a_client_shows_its_certificate_and_a_bad_file_is_named(gateway, connect, tmp_path):
    (key, certificate), (own_key, own) = self_signed(tmp_path, "baton"), self_signed(tmp_path, "client")
    pairs = [(key.read_bytes(), certificate.read_bytes())]
    address = gateway.listen(grpc.ssl_server_credentials(pairs, own.read_bytes(), require_client_auth=True))
    with pytest.raises(UnavailableError):
        connect(address, ca_file=certificate, max_retries=0).generate("a")
    assert connect(address, ca_file=certificate, cert_file=own, key_file=own_key).generate("a").text == "ok"
    for settings, problem in (
        ({"ca_file": key}, "ca_file is .*baton.key"),
        ({"ca_file": tmp_path / "absent"}, "ca_file is .*No such file"),
        ({"cert_file": own}, "together"),
        ({"cert_file": own, "key_file": key}, "client.pem.*baton.key"),
        ({"ca_file": certificate, "tls": False}, "need tls"),
    ):
        with pytest.raises(ValueError, match=problem):
            connect(address, **settings)
