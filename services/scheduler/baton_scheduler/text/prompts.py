"""Turns a prompt or a chat into token ids. Slow for long inputs: call it off the event loop, from any thread."""

import secrets
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from baton_scheduler.text.dialects import END_TOOL_CALL, END_TOOL_RESPONSE, TOOL_CALL, TOOL_RESPONSE, Thinking
from baton_scheduler.text.template import ChatTemplate, Conversation

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Span = tuple[int, int, int]  # a control token's id, and where its text starts and ends


# Qwen does not mark these as special, but a tool's result must not be able to close itself or forge a call.
_TOOL_TAGS = (TOOL_CALL, END_TOOL_CALL, TOOL_RESPONSE, END_TOOL_RESPONSE)


class PromptEncoder:
    """Gives transformers' ids, except that only the chat template can make control tokens in a chat."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self.template = ChatTemplate(tokenizer)
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        # A tokenizer.json may have been saved with these on.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._controls = _ControlTokens(self._backend)

    def encode_text(self, prompt: str) -> list[int]:
        return _encode(self._backend, prompt, add_special_tokens=True)

    def encode_chat(self, conversation: Conversation) -> tuple[list[int], Thinking]:
        masks = self._controls.masks(list(set(_strings(conversation))))
        prompt = self.template.render(Conversation(*_replaced(conversation, masks)) if masks else conversation)
        # The template writes the BOS token, if the model has one.
        ids = (
            self._controls.encode_masked(prompt) if masks else _encode(self._backend, prompt, add_special_tokens=False)
        )
        return ids, self.template.thinking_after(prompt)


class _ControlTokens:
    """Keeps control-token text in a chat from becoming control tokens.

    Such text is masked before the template runs, so all control tokens in the rendered prompt are the template's.
    Those are swapped for secret aliases, the masks come off, and a twin of the tokenizer that knows only the aliases
    encodes the whole prompt in one piece. Encoding it in parts would change the ids at their edges.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask, secret = secrets.token_hex(16), secrets.token_hex(16)
        added = tokenizer.get_added_tokens_decoder()
        controls = {id: token.content for id, token in added.items() if token.special or token.content in _TOOL_TAGS}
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
            token_id: AddedToken(self._aliases[token_id], normalized=False) if token_id in controls else token
            for token_id, token in added.items()
        }
        self._finder.add_tokens(list(added.values()))
        self._twin.add_tokens(list(renamed.values()))
        self._id_of_found = {self._finder.token_to_id(text): token_id for token_id, text in controls.items()}
        self._id_of_twin = {self._twin.token_to_id(token.content): token_id for token_id, token in renamed.items()}

    def masks(self, texts: list[str]) -> dict[str, str]:
        """What to put in place of those texts that need it."""
        pairs = ((text, self._mask_one(text, spans)) for text, spans in zip(texts, self._find(texts), strict=True))
        return {text: masked for text, masked in pairs if masked != text}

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


def _strings(value: Any) -> Iterator[str]:
    """Keys too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.items() if isinstance(value, dict) else value:
            yield from _strings(member)


def _replaced(value: Any, strings: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {strings.get(key, key): _replaced(member, strings) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(member, strings) for member in value]
    return strings.get(value, value) if isinstance(value, str) else value
