"""Samples from a CSV file that has one request a row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvgate.analysis.readers.delimited import read_csv
from kvgate.analysis.readers.lines import place
from kvgate.analysis.readers.score_rows import TOTALS, error_of
from kvgate.analysis.readers.ttft_samples import Sample, shown, tool_sample, whole, word
from kvgate.core import InputError

_NAMES = ("ttft", "time_to_first_token")
_UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1000}
_PER_SECOND = {
    spelling: count
    for name in _NAMES
    for unit, count in _UNITS.items()
    for spelling in (f"{name}_{unit}", f"{name}_({unit})", f"{name}({unit})", f"{name}_[{unit}]")
}
TIME_COLUMNS = (*_PER_SECOND, *_NAMES)
_LENGTHS = ("prompt_tokens", "input_tokens", "prompt_len", "input_len", "input_length", "length")
_OUTCOMES = ("status", "success", "ok")
_SUCCESS = frozenset({"ok", "200", "true", "yes", "1", "success", "successful", "completed"})
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \xa0\u202f]\d{3})+", re.A)
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.A | re.I)


def csv_samples(path: Path, notes: list[str]) -> Iterator[Sample]:
    count = 0
    loaded = 0
    for line, row in read_csv(path, TIME_COLUMNS):
        where = place(path, line)
        if (first := next(filter(None, row.values()), "")).lower() in TOTALS:
            notes.append(f"{where}: left out the row {shown(first)}.")
            continue
        counts = {key: _count(row.get(key, "")) for key in ("concurrency", "cached_tokens", "rep")}
        if "concurrency" in row and whole(counts, "concurrency", 1, where) > 1:
            loaded += 1
            continue
        if word(state := row.get("cache_state", "cold")) != "cold":
            raise InputError(f'{where}: cache_state is {shown(state)}, not "cold". Measure again.')
        fields = {
            "prompt_tokens": _count(row[_column(row, _LENGTHS, path, "the prompt's length")]),
            "ttft_s": _seconds(row, path, where),
            "rep": counts["rep"] if "rep" in row else count,
            "cached_tokens": counts["cached_tokens"],
            "error": error_of(row) or _bad_outcome(row),
        }
        count += 1
        yield tool_sample(fields, path, line, where)
    if not count + loaded:
        raise InputError(f"{place(path)}: has a header and no requests. Check the path.")
    if not count:
        raise InputError(f"{place(path)}: has no request at concurrency 1. Measure one at a time.")
    if loaded:
        notes.append(f"{place(path)}: rows left out as not lone requests: {loaded}.")


def _column(row: dict[str, str], names: Sequence[str], path: Path, what: str) -> str:
    found = next((name for name in names if name in row), None)
    if found is None:
        raise InputError(f"{place(path)}: has no column for {what}. Name one {names[0]}.")
    return found


def _bad_outcome(row: dict[str, str]) -> str | None:
    bad = (key for key in _OUTCOMES if row.get(key) and row[key].lower() not in _SUCCESS)
    return next((f"{key} {row[key]}" for key in bad), None)


def _seconds(row: dict[str, str], path: Path, where: str) -> Any:
    column = _column(row, TIME_COLUMNS, path, "the time")
    if column not in _PER_SECOND:
        raise InputError(f"{place(path)}: {column} has no unit. Name it ttft_s or ttft_ms.")
    text = row[column]
    if _PER_SECOND[column] > 1 and "," in text and _GROUPED.fullmatch(text):
        raise InputError(
            f"{where}: the comma in {shown(text)} ms may mark thousands or decimals. "
            "Write it without thousands, and with a decimal point."
        )
    value = _decimal(text)
    if isinstance(value, str) and not (error_of(row) or _bad_outcome(row)):
        raise InputError(f"{where}: {column} is {shown(text)}. Write a number, with no unit.")
    return value / _PER_SECOND[column] if isinstance(value, float) else value


def _count(text: str) -> Any:
    """A count has no fraction, so 32.000 and 32,000 are both thousands."""
    return _decimal(re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text)


def _decimal(text: str) -> Any:
    """What is no number stays a text, for the refusal to show."""
    return float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else text or None
