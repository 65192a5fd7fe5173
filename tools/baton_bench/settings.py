"""The settings of `baton bench`, but for those that choose the work."""

from dataclasses import dataclass
from typing import Literal

from baton.settings import setting

_TLS_CA_FILE = "For grpcs:// and https://, the PEM certificates to trust. Unset: the system's."


@dataclass(frozen=True)
class ClientSettings:
    """Which server is measured, and how it is called."""

    target: str = setting(
        "grpc://127.0.0.1:50051", "grpc://HOST:PORT for Baton, or http://HOST:PORT for any OpenAI-compatible server."
    )
    api_key: str | None = setting(None, "Sent as `authorization: Bearer`. It is never saved.")
    served_model_name: str | None = setting(None, "The model to ask for. Unset: the first that the server lists.")
    prompts_as: Literal["ids", "text", "chat"] = setting(
        "ids", "Send token ids, a text of as many words, or that text as a chat's message. Only text is tokenised."
    )
    prompt_salt: int | None = setting(
        None, "Sends the prompts of the run that had this salt. Unset: fresh ones, which no cache holds.", min=0
    )
    metrics_url: str | None = setting(
        None, "The server's Prometheus metrics, if they are not at the target's /metrics."
    )
    num_warmups: int = setting(2, "How many unmeasured requests go first.", min=0)
    max_retries: int = setting(0, "How often a request is sent again while the server is overloaded or away.", min=0)
    request_timeout: float = setting(600.0, "The seconds after which a request has failed.", min=0.001, max=1e6)
    tls_ca_file: str | None = setting(None, _TLS_CA_FILE)


@dataclass(frozen=True)
class SweepSettings:
    """What is varied, if anything."""

    sweep: Literal["rate", "max-num-batched-tokens", "max-num-seqs"] | None = setting(
        None, "Runs the work once for each value of the offered rate, or of a server's flag."
    )
    sweep_values: str | None = setting(
        None, "Such as 8,16,32. Unset, for the rate: it doubles until the server is saturated."
    )
    serve_command: str | None = setting(
        None, "Starts the server at the target, anew for each value of a swept flag, which takes the place of {}."
    )
    serve_timeout: float = setting(900.0, "The seconds that --serve-command may take to serve.", min=0.001, max=1e6)


@dataclass(frozen=True)
class ScoreSettings:
    """What a run is held to, what it costs, and where it is saved."""

    ttft_slo_ms: float = setting(1000.0, "The target for the first token.", min=0, max=1e9)
    itl_slo_ms: float = setting(100.0, "The target for a request's p95 gap between tokens.", min=0, max=1e9)
    gpu_hour_price: float | None = setting(None, "The price of one GPU for an hour. Unset: no cost.", min=0, max=1e9)
    gpus: float | None = setting(None, "How many GPUs are paid for. Unset: those in Baton's status.", min=0, max=1e9)
    out: str | None = setting(None, "The folder for result.json and report.html. Unset: bench-DATE-TIME.")


@dataclass(frozen=True)
class OutputsSettings:
    """What `baton bench outputs` asks of its two servers."""

    prompts: str | None = setting(None, "A file with one prompt a line. Unset: twelve built-in ones.")
    as_chat: bool = setting(False, "Send each prompt as a user's message, so that the chat templates count too.")
    max_tokens: int = setting(64, "The most tokens of an answer.", min=1, max=2**31 - 1)
    served_model_name: str | None = setting(None, "The model to ask for. Unset: the first that each server lists.")
    api_key: str | None = setting(None, "Sent as `authorization: Bearer`. It is never saved.")
    second_api_key: str | None = setting(None, "The second server's key. Unset: --api-key.")
    request_timeout: float = setting(600.0, "The seconds after which a request has failed.", min=0.001, max=1e6)
    html: str | None = setting(None, "A file for the report.")
    tls_ca_file: str | None = setting(None, _TLS_CA_FILE)
