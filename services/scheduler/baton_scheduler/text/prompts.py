"""Turns a prompt or a chat into token ids. Slow for long inputs: call it off the event loop, from any thread."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from baton_scheduler.errors import InvalidRequest

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Span = tuple[int, int, int]  # a control token's id, and where its text starts and ends


class Message(Protocol):
    @property
    def role(self) -> str: ...
    @property
    def content(self) -> str: ...


class PromptEncoder:
    """Gives transformers' ids, except that only the chat template can make control tokens in a chat."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        # A tokenizer.json may have been saved with these on.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._controls = _ControlTokens(self._backend)

    def encode_text(self, prompt: str) -> list[int]:
        return _encode(self._backend, prompt, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        contents = [message.content for message in messages]
        masked = self._controls.mask(contents)
        prompt = self._render([{"role": m.role, "content": text} for m, text in zip(messages, masked, strict=True)])
        if masked != contents:
            return self._controls.encode_masked(prompt)
        # The template writes the BOS token, if the model has one.
        return _encode(self._backend, prompt, add_special_tokens=False)

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("chat", "cannot be used, as this model has no chat template; send a prompt")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise InvalidRequest("chat.messages", f"were rejected by the model's chat template: {error}") from None


class _ControlTokens:
    """Keeps control-token text in messages from becoming control tokens.

    Such text is masked before the template runs, so all control tokens in the rendered prompt are the template's.
    Those are swapped for secret aliases, the masks come off, and a twin of the tokenizer that knows only the aliases
    encodes the whole prompt in one piece. Encoding it in parts would change the ids at their edges.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask, secret = secrets.token_hex(16), secrets.token_hex(16)
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token.content for token_id, token in added.items() if token.special}
        self._aliases = {token_id: f"<{secret}:{token_id}>" for token_id in controls}
        self._beginnings = {text[:end] for text in controls.values() for end in range(1, len(text))}
        self._longest = max(map(len, self._beginnings), default=0)

        # Matches added tokens just as the tokenizer does, and spends no time on the text between them.
        self._finder = Tokenizer(WordLevel({secret: 0}, unk_token=secret))
        self._twin = Tokenizer(tokenizer.model)  # shares the vocabulary's memory
        if tokenizer.normalizer is not None:
            self._finder.normalizer = self._twin.normalizer = tokenizer.normalizer
        if tokenizer.pre_tokenizer is not None:
            self._twin.pre_tokenizer = tokenizer.pre_tokenizer
        renamed = {
            token_id: AddedToken(self._aliases[token_id], normalized=False) if token.special else token
            for token_id, token in added.items()
        }
        self._finder.add_tokens(list(added.values()))
        self._twin.add_tokens(list(renamed.values()))
        self._id_of_found = {self._finder.token_to_id(text): token_id for token_id, text in controls.items()}
        self._id_of_twin = {self._twin.token_to_id(token.content): token_id for token_id, token in renamed.items()}

    def mask(self, contents: list[str]) -> list[str]:
        return [self._mask_one(content, spans) for content, spans in zip(contents, self._find(contents), strict=True)]

    def encode_masked(self, prompt: str) -> list[int]:
        parts, done = [], 0
        for token_id, start, end in self._find([prompt])[0]:
            parts += [prompt[done:start], self._aliases[token_id]]
            done = end
        parts = "".join([*parts, prompt[done:]]).split(self._mask)
        parts[1::2] = [chr(int(code)) for code in parts[1::2]]
        ids = _encode(self._twin, "".join(parts), add_special_tokens=False)
        return [self._id_of_twin.get(token_id, token_id) for token_id in ids]

    def _mask_one(self, content: str, spans: list[Span]) -> str:
        """Hides one character of each token: its last that is not white space, which templates may trim."""
        hidden = {start + len(content[start:end].rstrip()) - 1 for _, start, end in spans}
        # What follows this message in the prompt could complete a control token that it begins.
        trimmed = content.rstrip()
        if any(trimmed[-length:] in self._beginnings for length in range(1, self._longest + 1)):
            hidden.add(len(trimmed) - 1)
        parts, done = [], 0
        for index in sorted(hidden - {-1}):
            parts += [content[done:index], self._mask, str(ord(content[index])), self._mask]
            done = index + 1
        return "".join([*parts, content[done:]])

    def _find(self, texts: list[str]) -> list[list[Span]]:
        return [
            [
                (self._id_of_found[found], *offsets)
                for found, offsets in zip(encoding.ids, encoding.offsets, strict=True)
                if found in self._id_of_found
            ]
            for encoding in self._finder.encode_batch(texts)
        ]


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # The batch calls release the GIL, and `encode` does not.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
