"""Times in a table's cells, as spreadsheets rewrite them. Only the time between rows matters."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from baton_bench.work.traces.lines import BadValue, shown

HOUR_S, DAY_S = 3600, 86_400

_NUMBER = re.compile(r"\d{1,20}(?:[.,]\d+)?")
_MINUTES_AND_SECONDS = re.compile(r"(\d\d):(\d\d[.,]\d+)")
_MOMENT = re.compile(
    r"(?:(?P<date>.{6,40}?)(?:T|,?\s+))?(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_NAMED_DATES = [form.replace("%b", name) for form in ("%d %b %Y", "%b %d %Y", "%d %b %y") for name in ("%b", "%B")]
_DATE_FORMS = {
    "day first": ("%Y %m %d", "%d %m %Y", "%d %m %y", *_NAMED_DATES),
    "month first": ("%Y %m %d", "%m %d %Y", "%m %d %y", *_NAMED_DATES),
}
_ADVICE = "write times as 2023-11-16 18:15:46.680"


class Times:
    """Turns a column's cells, from top to bottom, into seconds since the first of them."""

    def __init__(self, unit_s: float | None) -> None:
        self._unit_s = unit_s  # of plain numbers
        self._form: str | None = None
        self._first_days: dict[str, int] = {}  # by each order of day and month that fits all dates so far
        self._first_s: float | None = None
        self._last_s: float | None = None

    def read(self, cell: str) -> float:
        try:
            form, seconds = self._parse(cell)
            self._form = self._form or form
            if form != self._form:
                raise BadValue(f"is {form}, but the first is {self._form}; write all alike")
        except BadValue as error:
            raise BadValue(f"the time {shown(cell)} {error}.") from None
        self._last_s = seconds
        if self._first_s is None:
            self._first_s = seconds
        return seconds - self._first_s

    def _parse(self, cell: str) -> tuple[str, float]:
        if _NUMBER.fullmatch(cell):
            self._unit_s = self._unit_s or _evident_unit_s(cell)
            return "a number", _decimal(cell) * self._unit_s
        if match := _MINUTES_AND_SECONDS.fullmatch(cell):  # how Excel shows, and saves, a time with a fraction
            return "minutes and seconds", self._nearest(int(match[1]) * 60 + _decimal(match[2]), HOUR_S, "hour")
        if not (match := _MOMENT.fullmatch(cell)):
            raise BadValue(f"is not a date with a time of day; {_ADVICE}")
        if match["second"] is None:
            raise BadValue(f"has lost its seconds; {_ADVICE}")
        hour = int(match["hour"])
        if match["half"]:
            hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
        seconds = hour * HOUR_S + int(match["minute"]) * 60 + _decimal(match["second"]) - _offset_s(match["zone"])
        if not match["date"]:
            return "a time of day", self._nearest(seconds, DAY_S, "date")
        return f"a date {'with' if match['zone'] else 'without'} a zone", self._days(match["date"]) * DAY_S + seconds

    def _nearest(self, seconds: float, period_s: int, lost: str) -> float:
        """A time that has lost its hour or its date is taken to be near the row above."""
        if self._last_s is None:
            return seconds
        step_s = (seconds - self._last_s + period_s / 2) % period_s - period_s / 2
        if abs(step_s) > period_s / 6:
            raise BadValue(f"has lost its {lost}, and is too far from the row above to tell it; {_ADVICE}")
        return self._last_s + step_s

    def _days(self, date: str) -> int:
        """Since the first date. Whether 01/02 is in January matters only once the date changes."""
        days = _day_numbers(date)
        self._first_days = {order: day for order, day in (self._first_days or days).items() if order in days}
        readings = {days[order] - first for order, first in self._first_days.items()}
        if not readings:
            raise BadValue(f"has no valid date, or not in the order of those above; {_ADVICE}")
        if len(readings) > 1:
            raise BadValue(f"may have the day or the month first; {_ADVICE}")
        return readings.pop()


@lru_cache(maxsize=16)
def _day_numbers(date: str) -> dict[str, int]:
    words, days = " ".join(re.findall(r"\w+", date)), {}
    for order, forms in _DATE_FORMS.items():
        for form in forms:
            with suppress(ValueError):
                days[order] = datetime.strptime(words, form).toordinal()
    return days


def _evident_unit_s(cell: str) -> float:
    value = _decimal(cell)
    if re.fullmatch(r"[45]\d{4}[.,]\d{7,}", cell):  # a spreadsheet's days since 1900
        return DAY_S
    for unit_s in (1, 1e-3, 1e-6, 1e-9):
        if 1e9 <= value * unit_s < 4e9:  # Unix time
            return unit_s
    raise BadValue("has no unit; name the column timestamp_s or timestamp_ms")


def _offset_s(zone: str | None) -> int:
    if not zone or zone.isalpha():
        return 0
    seconds = int(zone[1:3]) * HOUR_S + int(zone[3:].lstrip(":") or 0) * 60
    return -seconds if zone[0] == "-" else seconds


def _decimal(text: str) -> float:
    return float(text.replace(",", "."))
