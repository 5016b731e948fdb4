import glob
import json
from pathlib import Path

from pydantic import ValidationError

from kvgate.core import MeasurementError, Observation
from kvgate.core.files import slug

_HEADER = json.dumps({"format": "kvgate-journal", "version": 1}).encode() + b"\n"


def journals_of(folder: Path, arm: str, cell: str) -> list[Path]:
    return list((folder / slug(arm)).glob(f"{glob.escape(cell)}@*.jsonl"))


class Journal:
    """Observations on disk as they arrive, in one file for each arm, cell and configuration."""

    def __init__(self, folder: Path, arm: str, cell: str, configuration: str) -> None:
        self.path = folder / slug(arm) / f"{cell}@{configuration}.jsonl"

    def read(self) -> dict[str, Observation]:
        """Return the whole lines. A torn or damaged one is left out, and so measured again."""
        found: dict[str, Observation] = {}
        if not self.path.exists():
            return found
        with self.path.open("r+b") as file:
            whole = len(_HEADER) if file.readline() == _HEADER else 0
            for line in file if whole else ():
                if line.endswith(b"\n"):
                    whole += len(line)
                    try:
                        seen = Observation.model_validate_json(line)
                    except ValidationError:
                        continue
                    found[seen.id] = seen
            file.truncate(whole)  # or the next line would be joined to the torn one
        return found

    def append(self, seen: Observation) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                line = json.dumps(seen.model_dump(exclude_defaults=True)).encode() + b"\n"
                file.write(line if file.tell() else _HEADER + line)
        except OSError as error:
            raise MeasurementError(
                f"{self.path} cannot be written ({error.strerror}). Pass a writable folder with "
                "--kv-report."
            ) from None
