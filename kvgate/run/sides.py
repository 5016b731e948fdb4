"""What an arm may be held against: never only itself, and no bar that was set elsewhere."""

from typing import Any

from kvgate.core import MeasurementError
from kvgate.profiles.schema import Arm, ServerSettings
from kvgate.run.baselines import Baseline
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers.attestation import storage

_NO_PART_OF_A_BUILD = {"api_key_env", "concurrency", "startup_timeout", "request_timeout"}


def can_stand_in(baseline: Baseline, spec: CellSpec) -> bool:
    """Say whether a baseline may be the bar in place of the reference.

    Nothing shows what ran behind a URL, so that serves only an arm that is a URL too.
    """
    made = baseline.provenance
    reference = spec.reference
    is_its_format = made.kv_dtype is None or storage(made.kv_dtype) == storage(reference.kv)
    return is_its_format and (spec.arm.url is not None or made.engine == reference.engine)


def is_against_itself(selection: Selection, spec: CellSpec) -> bool:
    """Say whether the reference is a second start of the arm that nobody has asked for."""
    is_meant = selection.flags.update or selection.names_reference or spec.request.control
    return not is_meant and _build(spec.arm) == _build(spec.reference)


def check_against_itself(selection: Selection, spec: CellSpec, own: Baseline | None) -> None:
    """Raise unless something else would show a fault that both starts share."""
    arm = spec.arm.name
    if own is None:
        lack = "has no baseline that can stand for it"
        fix = "Record one on a good build with --update-baselines, or name"
    elif spec.request.needs_reference and len(selection.pairs) == 1:
        lack = "its baseline holds only how two starts differ"
        fix = "Name"
    else:
        return
    raise MeasurementError(
        f"{arm} would be held against a second start of itself, and {lack}, so a broken build "
        f"would pass. {fix} a good build as the reference with --kv-ref or --kv-ref-url."
    )


def _build(arm: Arm) -> dict[str, Any]:
    settings = arm.model_dump(include=ServerSettings.model_fields.keys() - _NO_PART_OF_A_BUILD)
    kv = arm.dtype or arm.kv if arm.kv == "auto" else arm.kv
    return settings | {"kv": kv if storage(kv) == "auto" else storage(kv)}
