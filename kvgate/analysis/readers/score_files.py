"""Read a file of scores, telling its format from its content."""

import re
from itertools import chain
from pathlib import Path

from kvgate.analysis.readers.delimited import field_name, read_csv
from kvgate.analysis.readers.jsonl import is_content, read_jsonl
from kvgate.analysis.readers.lines import Lines, place, read_lines
from kvgate.analysis.readers.score_results import read_result_scores
from kvgate.analysis.readers.score_rows import CSV, IDS, JSON_LINES, read_score_rows
from kvgate.analysis.readers.scores import Choice, ScoreFile
from kvgate.core import RESULTS_FORMAT, InputError

_RESULTS = re.compile(rf'"format"\s*:\s*"{RESULTS_FORMAT}"')
_ARRAY = re.compile(r"\[\s*(\{|\]|$)")
# A document's first line is a lone brace or ends inside it; a row's closes the object.
_DOCUMENT = re.compile(r"\{(.*[\[{,])?")


def read_scores(path: Path, choice: Choice) -> ScoreFile:
    rest = read_lines(path)
    first = next((pair for pair in rest if is_content(pair[1])), None)
    if first is None:
        raise InputError(f"{place(path)}: is empty. Check the path, and that the run finished.")
    opening, lines = first[1].strip(), chain([first], rest)
    if _ARRAY.match(opening):
        raise InputError(
            f"{place(path, first[0])}: is a JSON array. Write one object a line: jq -c '.[]' FILE"
        )
    if _DOCUMENT.fullmatch(opening) or _RESULTS.search(opening):
        side = _document(path, lines, choice)
    elif opening.startswith("{"):
        side = _json_lines(path, lines, choice)
    else:
        side = ScoreFile(path, CSV)
        read_score_rows(side, read_csv(path, IDS, lines=lines), choice)
    if not side.rows and not side.faults:
        raise InputError(" ".join([*side.notes, f"{place(path)}: has no rows. Run it again."]))
    return side


def _document(path: Path, lines: Lines, choice: Choice) -> ScoreFile:
    if not any(_RESULTS.search(line) for _, line in lines):
        raise InputError(
            f"{place(path)}: is neither kvgate's results.json nor one JSON object a line. From "
            "lm-evaluation-harness, give the samples_*.jsonl file that --log_samples writes."
        )
    if not path.is_file():
        raise InputError(f"{place(path)}: kvgate's results cannot come from a pipe. Name the file.")
    return read_result_scores(path, choice)


def _json_lines(path: Path, lines: Lines, choice: Choice) -> ScoreFile:
    side = ScoreFile(path, JSON_LINES)

    def note_torn(line: int) -> None:
        side.notes.append(f"{place(path, line)}: the last line is torn, and was left out.")

    rows = (
        (line, {field_name(key): value for key, value in row.items()})
        for line, row in read_jsonl(path, on_torn=note_torn, lines=lines)
    )
    read_score_rows(side, rows, choice)
    return side
