"""Token counts in a table's cells, however a locale groups their digits."""

import re

from baton_bench.work.traces.lines import MAX_TOKENS, BadValue, shown

_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]0+)?")
_DECIMAL = re.compile(r"\+?\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?")
_SPACERS = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")


class Counts:
    """A count is whole, so 1.313 can only be 1313. Only 1.000 has two readings, and earlier cells may settle it."""

    def __init__(self, delimiter: str) -> None:
        self._thousands_marks = {","} if delimiter == "," else set()

    def read(self, column: str, cell: str) -> int:
        text = _SPACERS.sub("", cell)
        if grouped := _GROUPED.fullmatch(text):
            mark = grouped["mark"]
            if text.partition(mark)[2] == "000" and mark not in self._thousands_marks:
                whole = text[:-4]
                raise BadValue(f"{column} is {shown(cell)}, which may mean {whole} or {whole}000; write digits alone.")
            self._thousands_marks.add(mark)
            text = text.replace(mark, "")
        value = float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else -1.0
        if not (value.is_integer() and 0 <= value <= MAX_TOKENS):
            found = shown(cell) if cell else "empty"
            raise BadValue(f"{column} is {found}, but must be a whole number from 0 to {MAX_TOKENS}.")
        return int(value)
