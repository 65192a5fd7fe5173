"""Records and tokens, to and from their messages."""

from collections.abc import Mapping

from baton.core.events import Emitted
from baton.core.hashing import HASH_BYTES
from baton.core.request import Attempt, Finish, Rank, Record, Sampling, Token
from baton.rpc.stubs import record_pb2

_FINISH_TO_PROTO = {
    None: record_pb2.FINISH_UNSPECIFIED,
    Finish.STOP: record_pb2.FINISH_STOP,
    Finish.LENGTH: record_pb2.FINISH_LENGTH,
}
_FINISH_FROM_PROTO = {value: finish for finish, value in _FINISH_TO_PROTO.items()}


def attempt_to_proto(attempt: Attempt) -> record_pb2.Attempt:
    return record_pb2.Attempt(request_id=attempt.request_id, number=attempt.number)


def attempt_from_proto(message: record_pb2.Attempt) -> Attempt:
    return Attempt(message.request_id, message.number)


def record_to_proto(record: Record, trace_context: Mapping[str, str] | None = None) -> record_pb2.Record:
    sampling = record.sampling
    return record_pb2.Record(
        attempt=attempt_to_proto(record.attempt),
        priority=record.rank.priority,
        arrival=record.rank.arrival,
        prompt_ids=record.prompt_ids,
        sampling=record_pb2.Sampling(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=dict(sampling.logit_bias),
            logprobs=sampling.logprobs,
        ),
        max_tokens=record.max_tokens,
        stop_token_ids=sorted(record.stop_token_ids),
        choices=record.choices,
        emitted_ids=record.emitted_ids,
        cache_salt=record.cache_salt,
        block_hashes=b"".join(record.block_hashes),
        trace_context=trace_context,
        grammar=record.grammar,
    )


def record_from_proto(message: record_pb2.Record) -> Record:
    sampling = message.sampling
    return Record(
        attempt=attempt_from_proto(message.attempt),
        rank=Rank(message.priority, message.arrival),
        prompt_ids=tuple(message.prompt_ids),
        sampling=Sampling(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=tuple(sorted(sampling.logit_bias.items())),
            logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        ),
        max_tokens=message.max_tokens,
        stop_token_ids=frozenset(message.stop_token_ids),
        choices=tuple(message.choices),
        emitted_ids=tuple(message.emitted_ids),
        cache_salt=message.cache_salt,
        block_hashes=split_hashes(message.block_hashes),
        grammar=message.grammar,
    )


def split_hashes(joined: bytes) -> tuple[bytes, ...]:
    return tuple(joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES))


def fill_token(message: record_pb2.Token, emitted: Emitted) -> None:
    """Writes into a message made by `tokens.add()`, which spares a report a copy of each of its tokens."""
    (request_id, number), message.choice, message.position, token, finish = emitted
    attempt = message.attempt
    attempt.request_id, attempt.number, message.id = request_id, number, token.id
    if finish:
        message.finish = _FINISH_TO_PROTO[finish]
    if token.logprob is not None:
        message.logprob = token.logprob
        message.top_ids.extend(token_id for token_id, _ in token.top)
        message.top_logprobs.extend(logprob for _, logprob in token.top)


def token_from_proto(message: record_pb2.Token) -> Emitted:
    token = (
        Token(message.id, message.logprob, tuple(zip(message.top_ids, message.top_logprobs, strict=True)))
        if message.HasField("logprob")
        else Token(message.id)
    )
    attempt = attempt_from_proto(message.attempt)
    return Emitted(attempt, message.choice, message.position, token, _FINISH_FROM_PROTO[message.finish])
