"""From the rows of a file to a seeded sample of examples. Only that sample's text is ever held."""

import ast
import hashlib
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvgate.analysis.readers.delimited import field_name
from kvgate.analysis.readers.lines import place
from kvgate.analysis.readers.printed import printed_texts
from kvgate.analysis.readers.scores import listing, natural
from kvgate.core import InputError, one_line
from kvgate.workloads.dataset.files import CsvRow, read_rows
from kvgate.workloads.judges.slices import FEWEST_IN_SLICE
from kvgate.workloads.tasks import MOST_SLICES

_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_ROLES = {"human": "user", "gpt": "assistant"}


class Columns(NamedTuple):
    """Each field is the key of the profile that names that column."""

    prompt: str
    answer: str
    slice: str | None
    tools: str | None


@dataclass(frozen=True)
class Example:
    where: str
    prompt: str | list[dict[str, Any]]
    answer: Any
    slice: str | None
    tools: list[Any] | None


@dataclass(frozen=True)
class Sample:
    examples: list[Example]
    top_ups: list[int]
    """The rank of each example that follows the random sample, to fill a small slice."""
    slices: list[str]
    """Those of the whole file."""
    rows: int


class _Entry(NamedTuple):
    where: str
    cells: dict[str, Any]
    is_csv: bool


class _Lowest:
    """The rows with the lowest hashes, of those that it was offered."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: dict[int, _Entry] = {}
        self._highest = 1 << 64

    def offer(self, key: int, entry: _Entry) -> None:
        if key < self._highest:
            self._kept.setdefault(key, entry)
        if len(self._kept) > 2 * self._size:
            self._kept = self.entries()
            self._highest = max(self._kept)

    def entries(self) -> dict[int, _Entry]:
        return {key: self._kept[key] for key in sorted(self._kept)[: self._size]}


@lru_cache(maxsize=16)
def sample(path: Path, columns: Columns, seed: int, size: int, stamp: object) -> Sample:
    """Return the prompts with the lowest seeded hashes. `stamp` changes when the file does.

    So the file's order has no say, a repeated prompt comes once, and a smaller sample is the
    start of a larger one.
    """
    names = {key: field_name(title) for key, title in columns._asdict().items() if title}
    drawn = _Lowest(size)
    by_slice: dict[str, _Lowest] = defaultdict(lambda: _Lowest(FEWEST_IN_SLICE))
    hashes = array("Q")
    count = 0
    for where, row in read_rows(path, names.values()):
        count += 1
        cells = _cells(path, where, row, names)
        asked = f"{seed} {cells['prompt']} {cells.get('tools')}".encode(errors="replace")
        key = int.from_bytes(hashlib.blake2b(asked, digest_size=16).digest()[:8])
        entry = _Entry(where, cells, isinstance(row, CsvRow))
        drawn.offer(key, entry)
        if "slice" in cells:
            hashes.append(key)
            by_slice[str(cells["slice"]).strip()].offer(key, entry)
        if len(by_slice) > MOST_SLICES:
            raise InputError(
                f"{place(path)}: the column {columns.slice!r} has over {MOST_SLICES} values. "
                "Name one with fewer as 'slice'."
            )
    if not count:
        raise InputError(f"{place(path)}: has no rows. Check the path.")
    beyond = _beyond(by_slice.values(), hashes, size)
    entries = [*drawn.entries().values(), *beyond.values()]
    examples = [_example(path, entry) for entry in entries]
    return Sample(examples, list(beyond), sorted(by_slice, key=natural), count)


def _beyond(slices: Iterable[_Lowest], hashes: Sequence[int], size: int) -> dict[int, _Entry]:
    """Return the first rows of each slice that the sample lacks, by their rank in the file."""
    firsts = {key: entry for each in slices for key, entry in each.entries().items()}
    keys = sorted(firsts)
    ranks = np.unique(hashes).searchsorted(np.array(keys, dtype=np.uint64)).tolist()
    return {rank: firsts[key] for rank, key in zip(ranks, keys, strict=True) if rank >= size}


def _cells(
    path: Path, where: str, row: Mapping[str, Any], names: Mapping[str, str]
) -> dict[str, Any]:
    cells = {}
    for key, name in names.items():
        if name not in row:
            raise InputError(
                f"{place(path)}, {where}: has no column {one_line(name)!r}. Set {key!r} in the "
                f"profile to one of: {listing(row)}."
            )
        value = cells[key] = row[name]
        if value in (None, []) or value != value or (isinstance(value, str) and not value.strip()):
            raise InputError(
                f"{place(path)}, {where}: {one_line(name)!r} is empty. Fill it, or delete the row."
            )
    return cells


def _example(path: Path, entry: _Entry) -> Example:
    where = entry.where
    cells = entry.cells
    answer = cells["answer"]
    if entry.is_csv:
        answer = printed_texts(answer.strip()) or answer.strip()
    prompt = _unpacked(cells["prompt"])
    tools = _unpacked(cells.get("tools"))
    messages = [_message(each) for each in prompt] if isinstance(prompt, list) else []
    if messages and all(messages):
        prompt = messages
    elif isinstance(cells["prompt"], str) and not _LIST_OF_MESSAGES.match(cells["prompt"]):
        prompt = cells["prompt"].encode(errors="replace").decode()
    else:
        raise InputError(
            f"{place(path)}, {where}: the prompt is neither text nor a list of messages, each with "
            "a role and content. Check the key 'prompt'."
        )
    if prompt is messages and messages[-1]["role"] == "assistant":
        raise InputError(
            f"{place(path)}, {where}: the chat ends with the assistant's turn, which would give "
            "the answer away. Remove that message."
        )
    if tools is not None and not (
        isinstance(tools, list) and all(isinstance(t, dict) for t in tools)
    ):
        raise InputError(f"{place(path)}, {where}: the tools are no list of objects. Write one.")
    part = str(cells["slice"]).strip() if "slice" in cells else None
    return Example(where, prompt, answer, part, tools and [_tool(each) for each in tools])


def _unpacked(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or as Python prints it."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip().replace("}\n {", "}, {"))  # numpy prints no commas
    return value


def _message(value: Any) -> dict[str, Any]:
    """Return nothing for what is no message. ShareGPT's `from` and `value` are read too."""
    message = _filled(value) if isinstance(value, dict) else {}
    if isinstance(message.get("from"), str) and "value" in message:
        message = {
            "role": _ROLES.get(message["from"], message["from"]),
            "content": message["value"],
        }
    has_words = isinstance(message.get("content"), str | list) or "tool_calls" in message
    return message if isinstance(message.get("role"), str) and has_words else {}


def _tool(value: dict[str, Any]) -> Any:
    return _filled(value if "function" in value else {"type": "function", "function": value})


def _filled(value: Any) -> Any:
    """Parquet gives each object the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _filled(inner) for key, inner in value.items() if inner is not None}
    return [_filled(inner) for inner in value] if isinstance(value, list) else value
