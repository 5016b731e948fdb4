"""Find the data set's Parquet files, and read their rows a few at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate.core import MeasurementError, one_line
from kvgate.servers.engines.base import expand

_COLUMNS = ["prompt", "answer", "random_string_to_prepend", "n_needles", "n_chars"]
# No bin reaches this far, so tokenizing such a row would only cost time.
SKIP_CHARACTERS = 1_300_000
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    answer: str
    prefix: str


def shard_paths(data: str, revision: str, needles: int) -> list[Path]:
    names = [f"{needles}needle/{needles}needle_{shard}.parquet" for shard in (0, 1)]
    folder = Path(expand(data, "mrcr.data"))
    if folder.is_dir() or folder.is_absolute():
        for name in names:
            if not (folder / name).is_file():
                raise MeasurementError(
                    f"{folder / name} does not exist. mrcr.data must be a folder laid out as the "
                    "data set is, with both shards of each needle count."
                )
        return [folder / name for name in names]
    from huggingface_hub import hf_hub_download

    try:
        return [
            Path(hf_hub_download(data, name, repo_type="dataset", revision=revision))
            for name in names
        ]
    except Exception as error:  # the hub raises many unrelated types
        cause = one_line(str(error).strip().partition("\n")[0], 200)
        raise MeasurementError(
            f"the data set {data} cannot be downloaded ({cause}). Check the network, or download "
            'it elsewhere and set mrcr.data to that folder. data = "generated" needs no download.'
        ) from None


def read_rows(path: Path, needles: int) -> Iterator[Conversation | None]:
    """Yield every row in order; None stands for one that is too long to use."""
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        if missing := [name for name in _COLUMNS if name not in file.schema_arrow.names]:
            raise _bad(path, f"it has no column {missing[0]!r}")
        if file.metadata.num_rows > _MOST_ROWS:
            raise _bad(path, f"it has more than {_MOST_ROWS:,} rows")
        batches = file.iter_batches(batch_size=2, columns=_COLUMNS, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield _conversation(row, needles, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise _bad(path, f"it is not a whole Parquet file ({one_line(str(error), 200)})") from None
    finally:
        pyarrow.default_memory_pool().release_unused()


def _conversation(row: dict[str, Any], needles: int, place: str) -> Conversation | None:
    for name in _COLUMNS:
        kind = int if name.startswith("n_") else str
        if not isinstance(row[name], kind):
            raise _bad(place, f"{name!r} must be {'an integer' if kind is int else 'text'}")
    if row["n_needles"] != needles:
        raise _bad(place, f"'n_needles' is {row['n_needles']} in a file of {needles} needles")
    if row["n_chars"] >= SKIP_CHARACTERS:
        return None
    try:
        messages = [{"role": m["role"], "content": m["content"]} for m in json.loads(row["prompt"])]
    except (ValueError, TypeError, KeyError, RecursionError):
        messages = []
    if not messages or not all(isinstance(text, str) for m in messages for text in m.values()):
        raise _bad(place, "'prompt' must be a JSON list of messages, each with a role and content")
    return Conversation(messages, row["answer"], row["random_string_to_prepend"])


def _bad(place: object, problem: str) -> MeasurementError:
    return MeasurementError(f"{place}: {problem}. Download the pinned revision of the data again.")
