"""Clients of the HTTP routes that show what is on the wire."""

import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx2

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
DEADLINE_S = 120


class Web(httpx2.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=DEADLINE_S, trust_env=False, verify=False)  # plain HTTP: load no CAs
        self._address = (urlsplit(url).hostname, urlsplit(url).port)
        self._threads = ThreadPoolExecutor(8)

    def ask(self, path, body, headers=None):
        """Sends NaN and half a surrogate pair too, which httpx's own encoder refuses."""
        return self.post(path, content=body if isinstance(body, bytes) else json.dumps(body), headers=headers)

    def submit(self, path, body, headers=None):
        """A future of `ask`."""
        return self._threads.submit(self.ask, path, body, headers)

    def dial(self):
        connection = socket.create_connection(self._address, DEADLINE_S)
        if self.base_url.scheme == "http":
            return connection
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        return trusting.wrap_socket(connection)

    def connect(self, path, body=b"", headers=None):
        """A socket on which the request has been sent. `headers` take the place of its Content-Length."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = [f"{name}: {value}\r\n" for name, value in (headers or {"content-length": len(data)}).items()]
        connection = self.dial()
        connection.sendall(f"POST {path} HTTP/1.1\r\nhost: baton\r\n{''.join(lines)}\r\n".encode() + data)
        return connection


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def events_of(text):
    """The chunks of a stream, which must have ended well."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", ""), text[-2000:]
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]
