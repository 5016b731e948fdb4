"""What `kvgate diagnose` found, as `diagnosis.json` stores it. None means that it was not told."""

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field

from kvgate.core import files
from kvgate.core.schema import Record, validate

DIAGNOSIS_FILE = "diagnosis.json"
_FORMAT = "kvgate-diagnosis"
_VERSION = 1
_SIZE_LIMIT = 16 * files.MIB

TensorName = Literal["keys", "values", "both"]
Phase = Literal["prefill", "decode", "both"]


class Finding(Record):
    sentence: str
    evidence: str


class Remedy(Record):
    layers: list[int]
    """Those to keep in full precision."""
    flag: str
    arm: str
    """A table to paste into the profile."""
    capacity_tokens: int | None = None
    capacity_tokens_before: int | None = None
    finished: bool = False
    """The search came to its end, and the set has held on a server that was started with it."""


class Curve(Record):
    name: str
    points: list[tuple[float, float]]
    expected: bool = False
    """It is what the curve before it was held against."""


class Picture(Record):
    title: str
    x_title: str
    y_title: str
    curves: list[Curve]


class Diagnosis(Record):
    format: str = _FORMAT
    version: int = _VERSION
    kvgate: str
    started: AwareDatetime
    profile: str
    engine: str
    model: str
    arm: str
    reference: str
    finished: bool = False
    error: str | None = None
    found: bool = False
    """Something is wrong, whether or not it could be placed."""
    layers: list[int] = Field(default_factory=list)
    """The most suspect first."""
    tensor: TensorName | None = None
    phase: Phase | None = None
    from_position: int | None = None
    boundaries: list[str] = Field(default_factory=list)
    """Those of `chunk`, `block` and `group` that the position lines up with."""
    needs: list[str] | None = None
    """Those of `batch`, `prefix hit` and `chunked prefill` without which it does not appear."""
    remedy: Remedy | None = None
    findings: list[Finding] = Field(default_factory=list)
    pictures: list[Picture] = Field(default_factory=list)


def read_diagnosis(path: Path) -> Diagnosis:
    data = files.read_versioned_json(path, _FORMAT, _VERSION, _SIZE_LIMIT)
    return validate(Diagnosis, data, str(path))
