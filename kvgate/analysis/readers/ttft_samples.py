"""One request's time to first token, and the checks that every format's requests pass."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate.analysis.readers.documents import dig
from kvgate.analysis.readers.lines import place
from kvgate.core import InputError, one_line

_SHORTEST_S = 1e-9
_LONGEST_S = 1e9  # keeps every ratio finite


@dataclass(frozen=True)
class Sample:
    path: Path
    line: int
    prompt_tokens: int
    rep: int
    ttft_s: float
    is_proved_cold: bool = True
    is_exact: bool = True
    """Whether its length is the one that was asked for. Other tools' prompts vary in theirs."""

    @property
    def place(self) -> str:
        return place(self.path, self.line)


def tool_sample(row: Mapping[str, Any], path: Path, line: int, where: str) -> Sample:
    """Check a row of `prompt_tokens`, `rep`, `ttft_s`, and maybe `cached_tokens` or `error`."""
    refuse_failed(row, where)
    return Sample(
        path,
        line,
        whole(row, "prompt_tokens", 1, where),
        whole(row, "rep", 0, where),
        seconds(row, where),
        is_proved_cold=proves_cold(row, "cached_tokens", where),
        is_exact=False,
    )


def refuse_failed(row: Mapping[str, Any], where: str) -> None:
    if row.get("error"):
        raise InputError(f"{where}: the request failed with {shown(row['error'])}. Measure again.")


def proves_cold(row: Mapping[str, Any], key: str, where: str) -> bool:
    if dig(row, key) is None:
        return False
    if cached := whole(row, key, 0, where):
        raise InputError(
            f"{where}: cached_tokens is {cached}, so the request was not cold. Measure again, "
            "with a new first token in each prompt, or with prefix caching off."
        )
    return True


def seconds(row: Mapping[str, Any], where: str) -> float:
    time: Any = row.get("ttft_s")
    if not is_number(time) or not _SHORTEST_S <= time <= _LONGEST_S:
        raise InputError(
            f"{where}: ttft_s is {shown(time)}. It must be a finite positive number of seconds, "
            "unquoted."
        )
    return float(time)


def whole(row: Mapping[str, Any], key: str, least: int, where: str) -> int:
    value = dig(row, key)
    # pandas writes the integers of a column with gaps as 1.0.
    if not is_number(value) or not least <= value < 2**53 or value % 1:
        raise InputError(
            f"{where}: {key} is {shown(value)}. It must be a whole number from {least}, unquoted."
        )
    return int(value)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e100


def word(value: object) -> str | None:
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else None


def shown(value: object) -> str:
    return "missing" if value is None else one_line(json.dumps(value, ensure_ascii=False), 200)
