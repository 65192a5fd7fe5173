"""What two workers tell each other in a hand-off, to and from its messages."""

from baton.core.events import Offered
from baton.core.lease import Outcome, Verdict
from baton.core.request import Attempt
from baton.rpc.records import fill_token, token_from_proto
from baton.rpc.stubs import prefill_pb2
from baton.rpc.stubs.record_pb2 import Fingerprint

_OUTCOME_TO_PROTO = {
    Outcome.CONFIRMED: prefill_pb2.OUTCOME_CONFIRMED,
    Outcome.NEEDLESS: prefill_pb2.OUTCOME_NEEDLESS,
    Outcome.PREEMPTED: prefill_pb2.OUTCOME_PREEMPTED,
    Outcome.FAILED: prefill_pb2.OUTCOME_FAILED,
}
_OUTCOME_FROM_PROTO = {value: outcome for outcome, value in _OUTCOME_TO_PROTO.items()}


def offer_to_proto(offered: Offered) -> prefill_pb2.Offer:
    message = prefill_pb2.Offer(blocks=offered.blocks)
    for emitted in offered.tokens:
        fill_token(message.tokens.add(), emitted)
    return message


def offer_from_proto(attempt: Attempt, message: prefill_pb2.Offer) -> Offered:
    return Offered(attempt, tuple(message.blocks), tuple(map(token_from_proto, message.tokens)))


def verdict_to_proto(verdict: Verdict) -> prefill_pb2.Verdict:
    return prefill_pb2.Verdict(outcome=_OUTCOME_TO_PROTO[verdict.outcome], reason=verdict.reason)


def verdict_from_proto(message: prefill_pb2.Verdict) -> Verdict:
    return Verdict(_OUTCOME_FROM_PROTO.get(message.outcome, Outcome.FAILED), message.reason)


def differences(here: Fingerprint, there: Fingerprint) -> list[str]:
    pairs = {name: (getattr(there, name), getattr(here, name)) for name in Fingerprint.DESCRIPTOR.fields_by_name}
    return [f"{name} is {theirs!r} there and {ours!r} here" for name, (theirs, ours) in pairs.items() if theirs != ours]
