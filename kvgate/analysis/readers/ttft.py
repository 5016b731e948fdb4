"""Read one arm's cold TTFT samples from JSON Lines files, and refuse any that is not valid."""

import difflib
import glob
import hashlib
import json
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvgate.analysis.readers.jsonl import read_jsonl
from kvgate.analysis.readers.lines import place
from kvgate.core import InputError, one_line
from kvgate.core.files import typed_path

_CACHED = "usage.prompt_tokens_details.cached_tokens"
_SHORTEST_S = 1e-9
_LONGEST_S = 1e9  # keeps every ratio finite

Skips = Mapping[int | None, int]
"""How many repetitions are warm-up, by prompt length. The key None covers the other lengths."""


@dataclass(frozen=True)
class Sample:
    path: Path
    line: int
    prompt_tokens: int
    rep: int
    ttft_s: float

    @property
    def place(self) -> str:
        return place(self.path, self.line)


@dataclass
class ArmTimes:
    sha256: dict[Path, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    warm_up: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def at(self, length: int) -> list[Sample]:
        return [sample for sample in self.samples if sample.prompt_tokens == length]

    def times(self, length: int) -> list[float]:
        return [sample.ttft_s for sample in self.at(length)]


def read_side(pattern: str, skips: Skips) -> ArmTimes:
    side = ArmTimes()
    known: dict[tuple[int, int, float], Sample] = {}
    for path in _expand(pattern):
        for sample in _read_file(path, side.notes):
            first = known.setdefault((sample.prompt_tokens, sample.rep, sample.ttft_s), sample)
            skip = skips.get(sample.prompt_tokens, skips.get(None, 0))
            if first is not sample:
                side.notes.append(f"{sample.place}: repeats {first.place}, and counts once.")
            else:
                (side.warm_up if sample.rep < skip else side.samples).append(sample)
        with path.open("rb") as file:
            side.sha256[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return side


def _expand(pattern: str) -> list[Path]:
    path = typed_path(Path(), pattern)
    # Path.glob takes no absolute pattern.
    names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not names:
        raise InputError(f"{place(path)}: no such file. Check the path or the pattern.")
    paths = [Path(name) for name in sorted(names)]
    for found in paths:
        if not found.is_file():
            raise InputError(
                f"{place(found)}: not a regular file. Name one, or a quoted glob: 'runs/*.jsonl'."
            )
    return paths


def _read_file(path: Path, notes: list[str]) -> Iterator[Sample]:
    reps: dict[tuple[int, int], Sample] = {}
    others = 0
    for line, row in read_jsonl(path):
        if not _counts(row, place(path, line)):
            others += 1
            continue
        sample = _sample(row, path, line)
        first = reps.setdefault((sample.prompt_tokens, sample.rep), sample)
        if first.ttft_s != sample.ttft_s:
            raise InputError(
                f"{sample.place}: rep {sample.rep} is also on line {first.line}, with another "
                "time. Keep each run in a file of its own."
            )
        yield sample
    if not reps:
        raise InputError(
            f'{place(path)}: no row has "type": "request", "concurrency": 1 and no "mixed". '
            "Check the path."
        )
    if others:
        notes.append(f"{place(path)}: rows left out as not lone requests: {others}.")


def _counts(row: dict[str, Any], where: str) -> bool:
    if (kind := _word(row.get("type"))) != "request":
        # A sample with a damaged label must not vanish as if it were some other kind of row.
        if "ttft_s" in row and (not kind or difflib.get_close_matches(kind, ["request"], 1, 0.8)):
            raise InputError(f'{where}: type is {_shown(row.get("type"))}. A sample has "request".')
        return False
    if isinstance(mixed := row.get("mixed"), str) and _word(mixed) in ("false", "no", "0"):
        raise InputError(f"{where}: mixed is the text {_shown(mixed)}. Write false, unquoted.")
    return not mixed and _whole(row, "concurrency", 1, where) == 1


def _sample(row: dict[str, Any], path: Path, line: int) -> Sample:
    where = place(path, line)
    if row.get("error"):
        raise InputError(f"{where}: the request failed with {_shown(row['error'])}. Measure again.")
    if _word(state := row.get("cache_state")) != "cold":
        raise InputError(f'{where}: cache_state is {_shown(state)}, not "cold". Measure again.')
    length = _whole(row, "prompt_tokens", 1, where)
    if _get(row, "usage.prompt_tokens") is not None:
        served = _whole(row, "usage.prompt_tokens", 0, where)
        if served != length:
            raise InputError(
                f"{where}: wrong length: prompt_tokens is {length}, but the server counted "
                f"{served}. Send the prompt as token ids."
            )
    if _get(row, _CACHED) is None:
        raise InputError(
            f"{where}: {_CACHED} is missing, so the request is not proved cold. Have the server "
            "report it (vLLM: --enable-prompt-tokens-details)."
        )
    if cached := _whole(row, _CACHED, 0, where):
        raise InputError(
            f"{where}: cached_tokens is {cached}, so the request was not cold. Measure again, "
            "with a new first token in each prompt."
        )
    time: Any = row.get("ttft_s")
    if type(time) not in (int, float) or not _SHORTEST_S <= time <= _LONGEST_S:
        raise InputError(
            f"{where}: ttft_s is {_shown(time)}. It must be a finite positive number of seconds, "
            "unquoted."
        )
    return Sample(path, line, length, _whole(row, "rep", 0, where), float(time))


def _get(row: Any, key: str) -> Any:
    for part in key.split("."):
        row = row.get(part) if isinstance(row, dict) else None
    return row


def _whole(row: dict[str, Any], key: str, least: int, where: str) -> int:
    value = _get(row, key)
    # pandas writes the integers of a column with gaps as 1.0.
    if type(value) not in (int, float) or not least <= value < 2**53 or value % 1:
        raise InputError(
            f"{where}: {key} is {_shown(value)}. It must be a whole number from {least}, unquoted."
        )
    return int(value)


def _word(value: object) -> str | None:
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else None


def _shown(value: object) -> str:
    return "missing" if value is None else one_line(json.dumps(value, ensure_ascii=False), 200)
