"""What every request asks and is answered. A request's seed says where in one long text its answer begins."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

DOCS = Path(__file__).parents[2] / "docs"
SPLIT_OVER_TOKENS = "Grüße aus 東京 🙂\n"
SPREAD = 0.7  # of the logarithm of a length: one request in twenty is 2.5 times the mean or more
LONGEST = 7  # times the mean


@dataclass(frozen=True)
class Script:
    text: str
    ids: list[int]
    starts: list[int]  # the characters that each token covers, in part or whole
    ends: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, least_tokens: int) -> "Script":
        text = "".join(path.read_text() for path in sorted(DOCS.glob("*.md")))
        text = text.replace("<|", "< |").replace("\n\n", f"\n{SPLIT_OVER_TOKENS}", 200)
        text = "".join(char for char in text if char.isprintable() or char == "\n")
        text *= math.ceil(2 * least_tokens / len(tokenizer.encode(text)))
        encoding = tokenizer.encode(text, add_special_tokens=False)
        return cls(text, encoding.ids, [start for start, _ in encoding.offsets], [end for _, end in encoding.offsets])

    def first(self, seed: int) -> int:
        """The index of an answer's first token."""
        return self._whole(seed * 7919 % (len(self.ids) // 2))

    def length(self, seed: int, tokens: int) -> int:
        """The least length of an answer that has so many tokens and ends with a whole character."""
        first = self.first(seed)
        return self._whole(first + tokens) - first

    def passage(self, seed: int, tokens: int) -> str:
        first = self.first(seed)
        return self.text[self.starts[first] : self.ends[first + tokens - 1]]

    def _whole(self, index: int) -> int:
        while index and self.starts[index] < self.ends[index - 1]:
            index += 1
        return index


def draw_length(draw: random.Random, mean: int) -> int:
    return min(math.ceil(mean * draw.lognormvariate(-(SPREAD**2) / 2, SPREAD)), LONGEST * mean)


def draw_rest(draw: random.Random, mean: int) -> int:
    """What is left of a request that is met at a random moment. Begun with these, requests end at a steady rate."""
    return min(math.ceil(draw.random() * mean * draw.lognormvariate(SPREAD**2 / 2, SPREAD)), LONGEST * mean)
