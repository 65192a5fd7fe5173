"""Ends a growing text before its first stop string."""

from bisect import bisect_left
from collections.abc import Sequence


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._initials = frozenset(stop[0] for stop in stops)
        self._longest = max(map(len, stops))
        self._held = ""
        self.matched = False

    def feed(self, text: str, *, last: bool) -> str:
        """What can be delivered now. Once `matched` is set, the text is over."""
        text = self._held + text
        if self._initials.isdisjoint(text):
            return text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.matched = True
            return text[: min(starts)]
        safe = len(text) if last else max(len(text) - self._longest, 0)
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
