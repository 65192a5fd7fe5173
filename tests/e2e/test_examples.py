"""The programs in examples/ and the snippets of the API's pages, run as they are written."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.cluster import wait_for
from tests.support.programs import ROOT, require, run, snippets

GO_LIBRARIES = {
    "golang-google-grpc-dev": "google.golang.org/grpc",
    "golang-github-golang-protobuf-1-5-dev": "github.com/golang/protobuf/proto/wire.go",  # which 1.3 lacks
}


def example(name, address):
    return run(sys.executable, f"examples/{name}", address).stdout


def test_the_stream_example(real):
    output = example("stream.py", real.address)
    assert re.fullmatch(r"request \w+\n.*Paris.*\n\d+ tokens, .*\nleft after .*\ngave up: .*\n", output, re.DOTALL)
    real.wait_until_idle()


def test_the_structured_example(real):
    assert example("structured.py", real.address) == "Paris Monday\nTokyo Friday\n"


def test_the_tool_call_example(real):
    assert re.fullmatch(r"temperature\(Tokyo\)\n.*23.*", example("tool_call.py", real.address), re.DOTALL)


def test_the_openai_example(real):
    assert re.fullmatch(r".*Paris.*\ncity='Paris'\n", example("openai_sdk.py", f"{real.url}/v1"), re.DOTALL)


@pytest.mark.parametrize(("page", "shown"), [("client.md", "sampling.top_p"), ("api.md", 'transport: "nixl"')])
def test_the_manuals_python(split, page, shown):
    assert shown in run(sys.executable, "-c", "\n".join(snippets(page, "python", split.address))).stdout


def test_the_openai_pages_python(real):
    [code] = snippets("openai.md", "python", real.address)
    assert "'transport': 'nixl'" in run(sys.executable, "-c", code.replace("http://127.0.0.1:8000", real.url)).stdout


@pytest.mark.interop
def test_the_grpcurl_example_and_the_manuals_command(split):
    require("grpcurl")
    output = run("examples/grpcurl.sh", split.address).stdout
    models, whole, *streamed = map(json.loads, re.findall(r"^\{$.*?^\}$", output, re.MULTILINE | re.DOTALL))
    assert len(models["models"]) == 1
    assert whole["choices"][0]["text"] in ("Paris", "Rome")
    assert streamed[-1]["usage"]["output_tokens"] == 3

    [command] = [block for block in snippets("api.md", "sh", split.address) if block.startswith("grpcurl")]
    assert json.loads(run("sh", "-c", command).stdout)["usage"]["output_tokens"] == 8


@pytest.fixture(scope="module")
def go_client(tmp_path_factory, split):
    """Built by the manual's commands, in a copy of what they read."""
    require("buf", "go", "protoc-gen-go", "protoc-gen-go-grpc")
    for package, path in GO_LIBRARIES.items():
        if not Path("/usr/share/gocode/src", path).exists():
            pytest.fail(f"Debian's {package} is not installed", pytrace=False)
    folder = tmp_path_factory.mktemp("go")
    for name in ("protos", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("buf.yaml", "buf.gen.yaml"):
        shutil.copy(ROOT / name, folder)
    [commands] = [block for block in snippets("api.md", "sh", split.address) if block.startswith("buf generate")]
    run("sh", "-ec", commands, cwd=folder)
    return lambda *flags, status=0: run(folder / "gen/ask", "-address", split.address, *flags, status=status)


def outcome(baton, result):
    """How Baton's log says that the Go client's request ended."""
    request_id = re.search(r"request (\w+)", result.stderr)[1]
    [line] = wait_for(lambda: [line for line in baton.up.logs() if line.get("request_id") == request_id], "no line")
    baton.wait_until_idle()
    return line["outcome"]


@pytest.mark.interop
def test_the_go_client_streams_the_whole_reply(go_client, split):
    result = go_client("-question", "Hello", "-max-tokens", 20)
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    assert result.stdout == split.generate(chat=chat, max_tokens=20, sampling={"temperature": 0}).choices[0].text
    assert ("20 tokens from decode-0" in result.stderr, outcome(split, result)) == (True, "ok")


@pytest.mark.interop
def test_the_go_clients_deadline_and_cancellation_stop_the_work(go_client, split):
    late = go_client("-max-tokens", 32_000, "-timeout", "2s", status=1)
    assert ("DeadlineExceeded" in late.stderr, outcome(split, late)) == (True, "cancelled")
    left = go_client("-max-tokens", 32_000, "-cancel-after", 3)
    assert ("cancelled after" in left.stderr, outcome(split, left)) == (True, "cancelled")


@pytest.mark.interop
def test_the_go_client_shows_a_refusal(go_client):
    assert "InvalidArgument: max_tokens is -1" in go_client("-max-tokens", -1, status=1).stderr
