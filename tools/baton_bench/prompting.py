"""Turns a request of the work into a call that a given server takes."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from baton.errors import StartError
from baton_bench.clients.interface import Call, CallError, Client
from baton_bench.clients.reception import Reception
from baton_bench.work.prompts import token_ids
from baton_bench.work.request import Request, Segment

PromptForm = Literal["ids", "text", "chat"]

# After a space, each is one token in common vocabularies.
_WORDS = """
    the of and to in is that for it as was with be by on not he this are or his from at which but have an had they you
    were their one all we can her has there been if more when will would who so no she other its may these what them
    than some him time into only do out up about new could two then first any now such like our over man me even most
    made after also did many before must through back years where much your way well down should because each just
    those people how too little state good very make world still own see men work long get here between both life
    """.split()  # noqa: SIM905

# No API gives a vocabulary's size, so the first of these bounds that the server takes stands for it.
_VOCABULARY_BOUNDS = (32_000, 4096, 1000, 256, 64)
_TRIAL_TIMEOUT_S = 300  # a first request may compile kernels


@dataclass(frozen=True)
class Prompter:
    model: str
    max_model_len: int | None = None
    form: PromptForm = "ids"
    vocabulary: range = range(len(_WORDS))
    other_models: frozenset[str] = frozenset()  # that a trace's requests may name
    tenant_keys: Mapping[str, str] = field(default_factory=dict)

    def call(self, request: Request, salt: int) -> Call:
        ids = token_ids(request.prompt, self.vocabulary, salt)
        return Call(
            model=request.model if request.model and request.model in self.other_models else self.model,
            prompt=ids if self.form == "ids" else " ".join([_WORDS[index] for index in ids]),
            max_tokens=request.output_tokens,
            as_chat=self.form == "chat",
            priority=request.priority,
            api_key=self.tenant_keys.get(request.tenant or ""),
        )


async def find_prompter(client: Client, model: str | None = None, form: PromptForm = "ids") -> Prompter:
    """Sends a request of one token, and so also finds a wrong URL, key or model. Raises StartError."""
    models = await served_models(client, model)
    name = next(iter(models))
    prompter = Prompter(name, models[name], form, other_models=frozenset(models))
    candidates = [replace(prompter, vocabulary=range(bound // 8, bound)) for bound in _VOCABULARY_BOUNDS]
    refusals = []
    for candidate in candidates if form == "ids" else [prompter]:
        call = candidate.call(Request(0, (Segment(0, 1),), 1), 0)
        try:
            async with asyncio.timeout(_TRIAL_TIMEOUT_S):
                trial = replace(call, prompt=[candidate.vocabulary[-1]]) if form == "ids" else call
                await client.stream(trial, Reception())
            return candidate
        except TimeoutError:
            raise StartError(f"{client.url} gave no token within {_TRIAL_TIMEOUT_S} s.") from None
        except CallError as error:
            if error.is_refusal:
                return candidate
            refusals.append(error)
            if error.fault != "invalid":
                break
    hint = " If it takes no token ids, try --prompts-as text or chat." if refusals[0].fault == "invalid" else ""
    raise StartError(f"{client.url} failed a trial request ({refusals[-1].told(client.api_key)}).{hint}")


async def served_models(client: Client, model: str | None) -> dict[str, int | None]:
    """The models that may be asked for, with their context lengths: `model` alone, if it is given."""
    try:
        models = await client.models()
    except CallError as error:
        if error.fault == "unavailable":
            raise StartError(f"No server answers at {client.url} ({error.told(client.api_key)}).") from None
        if model is None:
            raise StartError(
                f"{client.url} does not list its models ({error.told(client.api_key)}); check the URL and --api-key, "
                "or give --served-model-name."
            ) from None
        models = {}
    if model is None and not models:
        raise StartError(f"{client.url} lists no model; give --served-model-name.")
    return models if model is None else {model: models.get(model)}
