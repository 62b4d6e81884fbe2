"""Reads the text in a column's cells as missing values, numbers or dates."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd

Decimal = Literal[".", ","]
_DASHES = ("-", "--", "\u2013", "\u2014")
_MISSING = ("", "?", ".", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "nat", *_DASHES)
_NO_NUMBER = ("none", "missing", "unknown", "nil")  # Among other text, these may be categories.
_MOSTLY = 0.8  # A column with this share of numbers is meant to hold nothing else.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}
_SIGNS = _FULL_WIDTH | str.maketrans({"\u2212": "-"} | dict.fromkeys("$€£¥", ""))
_SPACES = " '\u00a0\u2009\u202f\u2019"
_TIME = r"(?:[ T]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?(?:Z|[+-]\d\d:?\d\d)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_NAMED = rf"(?:\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?)[-, ]+(?:\d\d){{1,2}}"
_CLEAR_DATE = re.compile(rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|{_NAMED}){_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(?:\d{{4}}|(?<=/)\d\d){_TIME}")


def _pattern(decimal: str, groups: str) -> re.Pattern:
    whole, fraction = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)", rf"[{decimal}]"
    digits = rf"(?:{whole}(?:{fraction}\d*)?|{fraction}\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"([-+]?)\s*({digits}|(?i:inf|infinity))\s*(%?)", re.ASCII)


_NUMBERS = {".": _pattern(".", "," + _SPACES), ",": _pattern(",", "." + _SPACES)}
_BARE = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?", re.ASCII)  # Most cells need no more than this.
_PLAIN = {
    ".": str.maketrans("", "", "," + _SPACES),
    ",": str.maketrans(",", ".", "." + _SPACES),
}


def number(text: str, decimal: Decimal) -> float | None:
    """Return the value of a cell, or None if it is no number.

    Example:
        >>> number("1.234,5 €", ","), number("(50%)", "."), number("1,5", ".")
        (1234.5, -0.5, None)
    """
    if decimal == "." and _BARE.fullmatch(text):
        return float(text)
    text = text.translate(_SIGNS).strip()
    text = f"-{text[:-1]}" if text.endswith("-") else text
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    if not (found := _NUMBERS[decimal].fullmatch(text)):
        return None
    sign, digits, percent = found.groups()
    return float(sign + digits.translate(_PLAIN[decimal])) / (100 if percent else 1)


def is_number(text: str, decimals: Iterable[Decimal] = (".", ",")) -> bool:
    """Return whether a cell is a number with any of these decimal marks."""
    return any(number(text, mark) is not None for mark in decimals)


def _as_text(value: object) -> str:
    """Spell a value so that 1 and 1.0, or True and "TRUE", are one category."""
    if type(value) is str and _BARE.fullmatch(value):
        return value
    if isinstance(value, bool | np.bool_ | str):
        text = " ".join(unicodedata.normalize("NFC", str(value)).split())
        return text.capitalize() if text.lower() in ("true", "false") else text
    if isinstance(value, list | dict | set | np.ndarray):
        raise TypeError(
            f"a cell's argument must be a string or a number, got {type(value).__name__}"
        )
    return str(value).removesuffix(".0") if isinstance(value, Real) else str(value)


class Cells:
    """A column as text. Each distinct value is read once.

    Attributes:
        texts: The distinct values.
        codes: For each row, the place of its value among those, or -1 if it is missing.
    """

    def __init__(self, column: pd.Series) -> None:
        self.name = column.name
        column = column.map(_as_text, na_action="ignore") if column.dtype == object else column
        self.codes, values = pd.factorize(column)
        self.texts = [_as_text(value) for value in values]

    def by_row(self, values: Iterable[float | None]) -> np.ndarray:
        """Return, from a value for each of ``texts``, one for each row. None becomes NaN."""
        return np.array([*values, None], dtype=float)[self.codes]

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def marks(self) -> set[str]:
        """Return the texts that stand for a missing value."""
        found = {it for it in self.texts if it.lower() in _MISSING}
        others = set(self.texts) - found
        if others and all(re.fullmatch("[A-Z]{2,4}", it) for it in others):
            found.discard("NA")  # Among codes, it is Namibia or North America.
        return found - {"-", "--"} if any(it.endswith("+") for it in others) else found

    def filled(self) -> list[str]:
        """Return the texts that would have to be numbers or dates."""
        return [it for it in self.texts if it.lower() not in _MISSING + _NO_NUMBER]

    def are_numbers(self, *decimals: Decimal) -> bool:
        """Return whether most distinct values are numbers. Those like 007 are codes."""
        texts = self.filled()[:1000]
        count = sum(is_number(it, decimals) for it in texts)
        are_codes = all(it.isdigit() for it in texts) and any(re.match(r"0\d", it) for it in texts)
        is_clear = count == len(texts) or (len(texts) > 20 and count >= _MOSTLY * len(texts))
        return count > 0 and is_clear and not are_codes

    def numbers(self, decimal: Decimal) -> np.ndarray:
        values = {it: number(it, decimal) for it in self.filled()}
        if bad := [text for text, value in values.items() if value is None]:
            raise ValueError(
                f"column {self.name!r} holds numbers, but also {bad[0]!r:.40}; correct that cell, or "
                "leave it empty"
            )
        return self.by_row(map(values.get, self.texts))

    def are_dates(self) -> bool:
        texts = self.filled()
        return bool(texts) and all(
            _CLEAR_DATE.fullmatch(it) or _YEAR_LAST.fullmatch(it) for it in texts
        )

    def _days_and_months(self) -> list[tuple[int, int]]:
        return [(int(it[1]), int(it[3])) for it in map(_YEAR_LAST.fullmatch, self.filled()) if it]

    def day_first(self, usual: bool | None = None) -> bool | None:
        """Return whether the day comes first where the year is last. Only one past the 12th shows it."""
        first, second = [any(pair[i] > 12 for pair in self._days_and_months()) for i in (0, 1)]
        return first if first != second else None if first else usual

    def seconds(self, usual: bool | None) -> np.ndarray:
        """Return dates as seconds since 1970. ``usual`` is as for ``day_first``."""
        texts, day_first = self.filled(), self.day_first(usual)
        is_clear = day_first is not None or all(a == b for a, b in self._days_and_months())
        values = dict[str, float]()
        for form, first in ((_CLEAR_DATE, False), (_YEAR_LAST, bool(day_first))):
            own = pd.Series(list(filter(form.fullmatch, texts)), dtype=object)
            parsed = pd.to_datetime(own, errors="coerce", dayfirst=first, utc=True, format="mixed")
            values.update(zip(own, seconds_of(parsed), strict=True))
        bad = [it for it in texts if np.isnan(values.get(it, np.nan))]
        if bad or not is_clear:
            problem = "is no date" if bad else "may have the day or the month first"
            raise ValueError(
                f"{(bad or [*values][-1:])[0]!r:.40} in column {self.name!r} {problem}; write dates as "
                "2024-12-31"
            )
        return self.by_row(map(values.get, self.texts))


def seconds_of(column: pd.Series) -> np.ndarray:
    """Return times as seconds since 1970, or durations as seconds."""
    if column.dtype.kind != "m":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    return column.dt.total_seconds().to_numpy(float)
