"""The one validator: what a front was asked goes in, and a request that the inside can trust comes out.

Sizes are checked before contents, so a front may pass its own containers without copying them.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.core.request import MAX_CHOICES, MAX_TOP_LOGPROBS, Sampling
from baton_scheduler.asked import Asked, AskedChat, AskedInput, AskedSampling
from baton_scheduler.chat_validation import ToolUse, check_chat
from baton_scheduler.checks import Allowance, check_count, check_ids, check_unicode, within
from baton_scheduler.errors import ContextExceeded, InvalidRequest
from baton_scheduler.limits import MAX_CHARS_PER_TOKEN, MAX_LISTED_TOKENS, MAX_STOP_CHARS, MAX_STOPS, MIN_CHAR_LIMIT
from baton_scheduler.resuming import Replay, ResumedChoice
from baton_scheduler.structure.formats import Format, check_format
from baton_scheduler.structure.grammars import Grammar, write_grammar
from baton_scheduler.text.dialects import Dialect, Thinking
from baton_scheduler.text.prompts import PromptEncoder
from baton_scheduler.text.turn import TurnForm

# Smaller values choose the same tokens as 0 and as this, but overflow or vanish in a kernel's float32.
MIN_TEMPERATURE = 1e-6
MIN_TOP_P = 1e-9

MAX_BIAS = 100


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: str  # the folder, or the name on the hub
    identity: str  # of the weights; empty if the scheduler cannot tell
    text_identity: str  # equal for checkpoints that make the same record of a request, and the same text of tokens
    system_fingerprint: str  # what clients are told of those two
    vocab_size: int
    max_model_len: int
    max_input_tokens: int
    max_output_tokens: int | None
    default_max_tokens: int
    default_sampling: Sampling
    end_token_ids: frozenset[int]
    encoder: PromptEncoder | None  # None: dummy weights without tokenizer files
    token_bytes: Mapping[int, bytes]
    vocabulary: Sequence[bytes]  # the same for grammars, by id; empty if there can be none
    marker_ids: Mapping[str, int]  # of those `dialects.MARKERS` that are one token
    control_names: Mapping[int, bytes]

    def token_label(self, token_id: int) -> bytes:
        """How logprobs show a token."""
        return self.token_bytes[token_id] or self.control_names.get(token_id, b"")


@dataclass(frozen=True)
class ValidRequest:
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    max_tokens: int
    stops: tuple[str, ...]
    stop_token_ids: frozenset[int]  # the model's end tokens too, unless they are ignored
    n: int
    priority: int
    form: TurnForm | None  # None: the output is all text
    grammar: Grammar | None  # not compiled yet
    is_chat: bool
    resumed: Mapping[int, ResumedChoice]  # by index

    @property
    def resumed_tokens(self) -> int:
        return sum(len(choice.ids) for choice in self.resumed.values())


class OutputLimit(NamedTuple):
    """A tenant's."""

    tokens: int | None = None
    cut: bool = False  # a `max_tokens` above this or any other limit is lowered, and not refused


NO_OUTPUT_LIMIT = OutputLimit()


class _Prompt(NamedTuple):
    field: str
    ids: Sequence[int]
    use: ToolUse = ToolUse()
    thinking: Thinking = Thinking.NO
    dialect: Dialect | None = None


def validate(
    asked: Asked, model: ServedModel, capacity: int | None, limit: OutputLimit = NO_OUTPUT_LIMIT
) -> ValidRequest:
    """`capacity` is the longest sequence that a worker can hold, if there is one. Tokenises, after the cheap checks."""
    sampling = check_sampling(asked.sampling, asked.logprobs, model.default_sampling, model.vocab_size)
    n = within("n", asked.n, 1, MAX_CHOICES, default=1)
    priority = within("priority", asked.priority, -(2**31), 2**31 - 1, default=0)
    stops = _check_stops(asked.stop, model)
    check_count("stop_token_ids", len(asked.stop_token_ids), MAX_LISTED_TOKENS)
    stop_token_ids = frozenset(check_ids("stop_token_ids", asked.stop_token_ids, model.vocab_size))
    if not asked.ignore_eos:
        stop_token_ids |= model.end_token_ids
    answer = check_format(asked.response_format)
    if asked.resume and asked.sampling.seed is None:
        raise InvalidRequest("sampling.seed", "is required with resume; send the x-baton-seed of the broken stream")

    prompt = _encode(asked.input, model)
    name, ids = prompt.field, prompt.ids
    if not ids:
        raise InvalidRequest(name, "is empty, but the model needs at least one token to continue")
    context, bound = model.max_model_len, "the model's context"
    if capacity is not None and capacity < context:
        context, bound = capacity, "the largest worker (see its --kv-cache-tokens and --max-model-len)"
    if len(ids) >= context:
        raise ContextExceeded(name, f"has {len(ids)} tokens, but {bound} holds {context}, the output included")
    if len(ids) > model.max_input_tokens:
        raise ContextExceeded(name, f"has {len(ids)} tokens, but --max-input-tokens allows {model.max_input_tokens}")
    prompt_ids = check_ids(name, ids, model.vocab_size)
    max_tokens = _check_max_tokens(
        asked.max_tokens, model, limit, context - len(ids), f"{bound}, which holds {context}"
    )
    form, grammar = _check_structure(answer, prompt, asked, model)
    if asked.input.chat and asked.input.chat.tool_choice == "none":
        sampling = _against_calls(sampling, model)
    is_chat = asked.input.chat is not None
    replay = Replay(model.vocab_size, model.token_bytes, max_tokens, stops, stop_token_ids, form)
    resumed = replay.choices(asked.resume.choices, n) if asked.resume else {}
    return ValidRequest(
        prompt_ids, sampling, max_tokens, stops, stop_token_ids, n, priority, form, grammar, is_chat, resumed
    )


def tokenize(asked: AskedInput, model: ServedModel) -> Sequence[int]:
    """Also takes inputs that are too long to generate from, so that callers can find out by how much."""
    return _encode(asked, model).ids


def check_sampling(asked: AskedSampling, logprobs: int | None, defaults: Sampling, vocab_size: int) -> Sampling:
    def option(name: str, low: float, high: float) -> float:
        return within(f"sampling.{name}", getattr(asked, name), low, high, default=getattr(defaults, name))

    temperature = option("temperature", 0, 100)
    top_k = defaults.top_k if asked.top_k is None else asked.top_k
    if top_k < -1:
        raise InvalidRequest("sampling.top_k", f"is {top_k}, but must be positive, or 0 or -1 to keep all tokens")
    check_count("sampling.logit_bias", len(asked.logit_bias), MAX_LISTED_TOKENS)
    biased = check_ids("sampling.logit_bias", sorted(asked.logit_bias), vocab_size)
    if logprobs is not None:
        within("logprobs", logprobs, 0, min(MAX_TOP_LOGPROBS, vocab_size), default=0)
    return Sampling(
        temperature=temperature if temperature >= MIN_TEMPERATURE else 0.0,
        top_k=int(top_k) if 0 < top_k < vocab_size else 0,
        top_p=max(option("top_p", 0, 1), MIN_TOP_P),
        min_p=option("min_p", 0, 1),
        # 53 bits, so that a seed survives JSON readers that hold numbers as doubles.
        seed=within("sampling.seed", asked.seed, 0, 2**64 - 1, default=secrets.randbits(53)),
        presence_penalty=option("presence_penalty", -2, 2),
        frequency_penalty=option("frequency_penalty", -2, 2),
        repetition_penalty=option("repetition_penalty", 0.01, 100),
        logit_bias=tuple(
            (id, within(f"sampling.logit_bias[{id}]", asked.logit_bias[id], -MAX_BIAS, MAX_BIAS, default=0.0))
            for id in biased
        ),
        logprobs=logprobs,
    )


def _encode(asked: AskedInput, model: ServedModel) -> _Prompt:
    match asked.prompt, asked.token_ids, asked.chat:
        case str(prompt), None, None:
            encoder, allowance = _reader_of("prompt", model)
            allowance.text("prompt", prompt)
            return _Prompt("prompt", encoder.encode_text(prompt))
        case None, ids, None if ids is not None:
            return _Prompt("token_ids", ids)
        case None, None, AskedChat() as chat:
            encoder, allowance = _reader_of("chat", model)
            conversation, use = check_chat(chat, allowance)
            chat_ids, thinking = encoder.encode_chat(conversation)
            return _Prompt("chat", chat_ids, use, thinking, encoder.template.dialect if use.tools else None)
    raise InvalidRequest("input", "must be exactly one of prompt, token_ids and chat")


def _reader_of(name: str, model: ServedModel) -> tuple[PromptEncoder, Allowance]:
    if model.encoder is None:
        raise InvalidRequest(name, "needs a tokenizer, and this model has no tokenizer files; send token_ids")
    limit = max(MAX_CHARS_PER_TOKEN * model.max_model_len, MIN_CHAR_LIMIT)
    why = f"are read for a context of {model.max_model_len} tokens"
    return model.encoder, Allowance(name, limit, why, ContextExceeded)


def _check_structure(
    answer: Format | None, prompt: _Prompt, asked: Asked, model: ServedModel
) -> tuple[TurnForm | None, Grammar | None]:
    use = prompt.use
    names = frozenset(tool.name for tool in use.tools)
    form = TurnForm(prompt.thinking, prompt.dialect, names, use.parallel, formatted=answer is not None)
    if grammar := write_grammar(answer, use, form, model.marker_ids):
        if not model.vocabulary:
            raise InvalidRequest(grammar.field, "needs a model with tokenizer files and an end token")
        if asked.ignore_eos:
            raise InvalidRequest(
                "ignore_eos", f"cannot be used with {grammar.field}, whose end only an end token marks"
            )
    return form if form.dialect or form.thinking is not Thinking.NO else None, grammar


def _against_calls(sampling: Sampling, model: ServedModel) -> Sampling:
    """Bars the token that opens a call. A model that is shown no tools may still copy an earlier turn's call."""
    dialect = model.encoder.template.dialect if model.encoder else None
    if dialect is None or dialect.opener not in model.marker_ids:
        return sampling
    biases = dict(sampling.logit_bias) | {model.marker_ids[dialect.opener]: -MAX_BIAS}
    return replace(sampling, logit_bias=tuple(biases.items()))


def _check_max_tokens(asked: int | None, model: ServedModel, limit: OutputLimit, room: int, bound: str) -> int:
    most = min(limit.tokens or room, model.max_output_tokens or room, room)
    if asked is None:
        return min(model.default_max_tokens, most)
    if asked < 1:
        raise InvalidRequest("max_tokens", f"is {asked}, but must be at least 1")
    if limit.cut:
        return min(asked, most)
    if limit.tokens is not None and asked > limit.tokens:
        raise InvalidRequest("max_tokens", f"is {asked}, but this tenant's max_output_tokens allows {limit.tokens}")
    if model.max_output_tokens is not None and asked > model.max_output_tokens:
        raise InvalidRequest("max_tokens", f"is {asked}, but --max-output-tokens allows {model.max_output_tokens}")
    if asked > room:
        raise ContextExceeded("max_tokens", f"is {asked}, but this prompt leaves room for {room} in {bound}")
    return asked


def _check_stops(stops: Sequence[str], model: ServedModel) -> tuple[str, ...]:
    check_count("stop", len(stops), MAX_STOPS)
    if stops and model.encoder is None:
        raise InvalidRequest("stop", "needs a tokenizer, and this model has no tokenizer files; send stop_token_ids")
    for index, stop in enumerate(stops):
        if not 0 < len(stop) <= MAX_STOP_CHARS:
            raise InvalidRequest(f"stop[{index}]", f"has {len(stop)} characters, but must have 1 to {MAX_STOP_CHARS}")
        check_unicode(f"stop[{index}]", stop)
    return tuple(stops)
