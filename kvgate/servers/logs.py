"""A server's log: its real cause of death, and keeping keys out of it."""

import re
from pathlib import Path

from kvgate.core import one_line, redact
from kvgate.core.files import MIB

_READ_LIMIT = 8 * MIB
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) ?)?((ERROR|CRITICAL) [\d-]+ [\d:.]+ \[[^]]*\] ?)?")
_ERROR = re.compile(r"^[\w.]*(Error|Exception)\b|^[\w -]{0,40}: error: |^Fatal Python error")
# vLLM ends with these, long after the worker's own error.
_ECHO = re.compile(r"root cause|EngineDeadError|Engine ?[Cc]ore .*(failed|died)|CancelledError")


def read_log(path: Path, *, tail: bool = False) -> str:
    with path.open("rb") as file:
        if tail:
            file.seek(max(0, path.stat().st_size - _READ_LIMIT))
        return _COLOUR.sub("", file.read(_READ_LIMIT).decode(errors="replace"))


def cause_in(log: str) -> str:
    """Return the log's first real error, its last if that is another, or else its last lines."""
    lines = [text for line in log.splitlines() if (text := _PREFIX.sub("", line).rstrip())]
    found = [n for n, line in enumerate(lines) if _ERROR.match(line) and not _ECHO.search(line)]
    chosen: list[str] = []
    for number in found[:1] + found[-1:]:
        # pydantic names the problem on the lines after its own.
        chosen += lines[number : number + (3 if "validation error" in lines[number] else 1)]
    shown = dict.fromkeys(chosen or lines[-5:] or ["(the log is empty)"])
    return "\n".join(f"  | {one_line(line, 600)}" for line in shown)


def redact_log(path: Path) -> None:
    scratch = path.with_suffix(".tmp")
    with (
        path.open(encoding="utf-8", errors="replace") as raw,
        scratch.open("w", encoding="utf-8") as clean,
    ):
        while lines := raw.readlines(MIB):
            clean.write(redact("".join(lines)))
    scratch.replace(path)
