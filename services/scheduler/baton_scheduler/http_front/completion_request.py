"""The body of /v1/completions."""

from typing import Any, ClassVar

from baton_scheduler.asked import AskedInput
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.http_front.options import Call, Options
from baton_scheduler.http_front.wire import Whole, shown

MAX_PROMPT_CHOICES = 2048  # prompts times `n`


class CompletionRequest(Options):
    neutral: ClassVar = {**Options.neutral, "suffix": "", "add_special_tokens": True}

    prompt: Any
    logprobs: Whole | None = None


def translate_completion(body: dict[str, Any]) -> Call:
    if body.get("logprobs") is False:  # as a chat has it
        body = body | {"logprobs": None}
    request = CompletionRequest.read(body)
    inputs = [
        (_input(request.model, name, prompt), {"prompt": name, "token_ids": name})
        for name, prompt in _prompts(request.prompt, request.n or 1).items()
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


def _input(model: str | None, name: str, prompt: object) -> AskedInput:
    if isinstance(prompt, str):
        return AskedInput(model, prompt=prompt)
    if not isinstance(prompt, list):
        raise InvalidRequest(name, f"is {shown(prompt)}, but must be a string or an array of token ids")
    if set(map(type, prompt)) - {int}:
        index = next(index for index, id in enumerate(prompt) if type(id) is not int)
        raise InvalidRequest(f"{name}[{index}]", f"is {shown(prompt[index])}, but must be a token id")
    return AskedInput(model, token_ids=prompt)
