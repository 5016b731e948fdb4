"""The documents that drift is measured on: generated, or the user's own."""

import glob
import random
from collections.abc import Sequence
from pathlib import Path

from kvgate.core import MeasurementError, Model, digest, files
from kvgate.servers.engines.base import expand
from kvgate.workloads import prose

_SIZE_LIMIT = 64 * files.MIB
_MOST_DOCUMENTS = 10_000
_MOST_CHARACTERS_A_TOKEN = 16


def generated(model: Model, rng: random.Random, length: int) -> list[int]:
    """Return a logbook that now and then quotes an early entry, so that old keys matter."""
    tokens, entries = model.encode(f"Logbook {rng.getrandbits(32):08x}"), list[str]()
    while len(tokens) < length:
        if len(entries) > 3 and rng.random() < 0.35:
            number = rng.randrange(len(entries) // 2)
            line = f"As on day {number + 1}: {entries[number]}"
        else:
            entries.append(f"{prose.sentence(rng)} It costs {rng.randrange(100, 1000)} coins.")
            line = f"Day {len(entries)}: {entries[-1]}"
        tokens += model.encode_more(f"\n{line}")
    return tokens[:length]


def from_files(model: Model, patterns: Sequence[str], length: int, seed: int) -> list[list[int]]:
    """Return the opening of each distinct file that is long enough, in a seeded order."""
    paths: set[Path] = set()
    for pattern in patterns:
        matches = glob.glob(expand(pattern, "drift.documents"), recursive=True)  # noqa: PTH207
        if not (found := {path for path in map(Path, matches) if path.is_file()}):
            raise MeasurementError(f"drift.documents: no file matches {pattern}. Correct it.")
        paths |= found
    if len(paths) > _MOST_DOCUMENTS:
        raise MeasurementError(
            f"drift.documents matches over {_MOST_DOCUMENTS:,} files. Use fewer."
        )
    documents = {}
    for path in paths:
        text = files.read_text(path, _SIZE_LIMIT, allow_marks=True)
        tokens = model.encode(text[: length * _MOST_CHARACTERS_A_TOKEN])[:length]
        if len(tokens) == length:
            documents[digest([seed, tokens])] = tokens
    if not documents:
        raise MeasurementError(
            f"none of the {len(paths)} files in drift.documents has {length:,} tokens. Use longer "
            "ones, or a shorter length or far_positions."
        )
    return [documents[key] for key in sorted(documents)]
