"""The few classes into which requests are sorted, for labels and for searches that can only test equality."""

from typing import Literal

Endpoint = Literal["grpc", "chat_completions", "completions"]
Length = Literal["short", "medium", "long"]

DEFAULT_TENANT = "default"


def prompt_length(tokens: int) -> Length:
    return "short" if tokens <= 512 else "medium" if tokens <= 4096 else "long"


def output_length(tokens: float) -> Length:
    return "short" if tokens <= 128 else "medium" if tokens <= 1024 else "long"


def wait_class(seconds: float) -> str:
    return "0-100ms" if seconds <= 0.1 else "100ms-1s" if seconds <= 1 else "1s-10s" if seconds <= 10 else "10s+"
