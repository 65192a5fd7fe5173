"""The few calls of llguidance that Baton makes, with its silent failures turned into exceptions."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# By default llguidance tokenises forced text itself: seconds of work for a long run of it, partly under the GIL.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    """The message may quote the grammar."""


class _Tokens:
    """What TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], eos_token_id: int) -> None:
        self.tokens, self.eos_token_id = list(tokens), eos_token_id

    def __call__(self, _text: bytes) -> list[int]:
        return []  # only forced text would be tokenised


def index_tokens(tokens: Sequence[bytes], end_token_ids: Sequence[int]) -> LLTokenizer:
    """`tokens` has the text of every id of the model. One without text is never allowed, unless it is an end token."""
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, end_token_ids[0])), eos_token=list(end_token_ids))


def compile_grammar(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """`grammar` is in llguidance's Lark syntax. Releases the GIL."""
    matcher = LLMatcher(tokens, _OPTIONS + grammar, log_level=0, limits=_LIMITS)
    _raise_if_failed(matcher)
    return matcher


def next_mask(matcher: LLMatcher) -> bytes:
    """A bit for each token. Releases the GIL. A failed matcher would offer the end tokens, as if all were well."""
    mask = matcher.compute_bitmask()
    _raise_if_failed(matcher)
    return mask


def _raise_if_failed(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        raise GrammarError("no token of the model can continue the text")
    if "Current row has" in error:
        raise GrammarError("too many ways lead on from one place, as in an object with over 500 optional properties")
    if "oneOf constraints are not supported" in error:
        raise GrammarError("the options of a oneOf cannot be shown to exclude each other; use anyOf")
    if "circular references with sibling keys" in error:
        raise GrammarError("a recursive $ref has other keywords beside it, or its union's tag is not in required")
    # Positions and numbered lines refer to the grammar that Baton wrote, which the caller never sees.
    lines = [line.strip() for line in error.splitlines() if not line.startswith(("<non-verbose", "   ", "\t"))]
    cause = " ".join(line for line in lines if not line.split(" | ")[0].isdigit())
    cause = cause.partition(": ")[2] if cause.startswith("at ") else cause
    raise GrammarError(cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}")
