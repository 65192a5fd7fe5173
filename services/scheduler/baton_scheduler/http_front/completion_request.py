"""The body of /v1/completions."""

import json
from typing import Any, ClassVar

from baton_scheduler.asked import AskedInput
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.http_front.options import Call, Options
from baton_scheduler.http_front.wire import Whole, shown
from baton_scheduler.limits import MAX_REQUEST_BYTES

MAX_PROMPT_CHOICES = 2048  # prompts times `n`

_LARGE_OPTIONS = ("response_format", "structured_outputs", "logit_bias", "stop", "stop_token_ids")


class CompletionRequest(Options):
    neutral: ClassVar = {**Options.neutral, "suffix": "", "add_special_tokens": True}

    prompt: Any
    logprobs: Whole | None = None


def translate_completion(body: dict[str, Any]) -> Call:
    if body.get("logprobs") is False:  # as a chat has it
        body = body | {"logprobs": None}
    request = CompletionRequest.read(body)
    prompts = _prompts(request.prompt, request.n or 1)
    if len(prompts) > 1:
        _check_repeats(body, len(prompts))
    inputs = [
        (_input(request.model, name, prompt), {"prompt": name, "token_ids": name}) for name, prompt in prompts.items()
    ]
    return request.call_with(inputs, request.max_tokens, request.logprobs)


def _prompts(given: object, n: int) -> dict[str, object]:
    """By the name of each in an error."""
    if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
        return {"prompt": given}
    if len(given) > 1 and len(given) * max(n, 1) > MAX_PROMPT_CHOICES:
        problem = f"has {len(given)} prompts and n is {n}, but at most {MAX_PROMPT_CHOICES} choices are made in all"
        raise InvalidRequest("prompt", problem)
    return {f"prompt[{index}]": prompt for index, prompt in enumerate(given)}


def _check_repeats(body: dict[str, Any], prompts: int) -> None:
    """Each prompt becomes a request with its own copy of the options, which is checked and sent to a worker."""
    size = len(json.dumps([body.get(name) for name in _LARGE_OPTIONS]))
    if prompts * size > MAX_REQUEST_BYTES:
        problem = f"has {prompts} prompts that each repeat {size} bytes of options, which is over {MAX_REQUEST_BYTES}"
        raise InvalidRequest("prompt", f"{problem} in all; send fewer at a time")


def _input(model: str | None, name: str, prompt: object) -> AskedInput:
    if isinstance(prompt, str):
        return AskedInput(model, prompt=prompt)
    if not isinstance(prompt, list):
        raise InvalidRequest(name, f"is {shown(prompt)}, but must be a string or an array of token ids")
    if set(map(type, prompt)) - {int}:
        index = next(index for index, id in enumerate(prompt) if type(id) is not int)
        raise InvalidRequest(f"{name}[{index}]", f"is {shown(prompt[index])}, but must be a token id")
    return AskedInput(model, token_ids=prompt)
