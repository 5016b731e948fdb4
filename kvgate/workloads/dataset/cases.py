"""From the rows of a file to a seeded sample of cases. Only that sample is ever held."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kvgate.analysis.readers.delimited import field_name
from kvgate.analysis.readers.lines import place
from kvgate.analysis.readers.printed import printed_texts
from kvgate.analysis.readers.scores import listing, natural
from kvgate.core import InputError, one_line
from kvgate.workloads.dataset.files import CsvRow, read_rows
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
class Case:
    where: str
    prompt: str | list[dict[str, Any]]
    answer: Any
    slice: str | None
    tools: list[Any] | None


@dataclass(frozen=True)
class Sample:
    cases: list[Case]
    slices: list[str]
    """Those of the whole file."""
    rows: int


@lru_cache(maxsize=16)
def sample(path: Path, columns: Columns, seed: int, size: int, stamp: object) -> Sample:
    """Return the prompts with the lowest seeded hashes. `stamp` changes when the file does.

    So the file's order has no say, a repeated prompt comes once, and a smaller sample is the
    start of a larger one.
    """
    names = {key: field_name(title) for key, title in columns._asdict().items() if title}
    kept: dict[bytes, tuple[str, dict[str, Any]]] = {}
    highest = b"\xff" * 17
    slices: set[str] = set()
    count = 0
    for where, row in read_rows(path, names.values()):
        count += 1
        cells = _cells(path, where, row, names)
        if "slice" in cells:
            slices.add(str(cells["slice"]).strip())
            if len(slices) > MOST_SLICES:
                raise InputError(
                    f"{place(path)}: the column {columns.slice!r} has over {MOST_SLICES} values. "
                    "Name one with fewer as 'slice'."
                )
        asked = f"{seed} {cells['prompt']} {cells.get('tools')}".encode(errors="replace")
        key = hashlib.blake2b(asked, digest_size=16).digest()
        if key < highest:
            if isinstance(row, CsvRow):
                answer = cells["answer"].strip()
                cells["answer"] = printed_texts(answer) or answer
            kept.setdefault(key, (where, cells))
        if len(kept) > 2 * size:
            kept = {key: kept[key] for key in sorted(kept)[:size]}
            highest = max(kept)
    if not count:
        raise InputError(f"{place(path)}: has no rows. Check the path.")
    cases = [_case(path, *kept[key]) for key in sorted(kept)[:size]]
    return Sample(cases, sorted(slices, key=natural), count)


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


def _case(path: Path, where: str, cells: Mapping[str, Any]) -> Case:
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
    return Case(where, prompt, cells["answer"], part, tools and [_tool(each) for each in tools])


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
