"""What an arm may be held against: never only itself, and no bar that was set elsewhere."""

from kvgate.core import MeasurementError
from kvgate.profiles.schema import Arm, ServerSettings
from kvgate.run.baselines import Baseline
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers.attestation import storage
from kvgate.servers.endpoint import is_one_server

_NO_PART_OF_A_BUILD = {"api_key_env", "concurrency", "startup_timeout", "request_timeout"}
_BUILD = ServerSettings.model_fields.keys() - _NO_PART_OF_A_BUILD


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
    return not is_meant and _is_one_build(spec.arm, spec.reference)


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


def _is_one_build(arm: Arm, other: Arm) -> bool:
    if is_one_server(arm.url, other.url):
        other = other.model_copy(update={"url": arm.url})
    if arm.model_dump(include=_BUILD) != other.model_dump(include=_BUILD):
        return False
    # With no dtype named, `auto` may be any of the full-precision formats.
    stored = {side.dtype or "auto" if side.kv == "auto" else side.kv for side in (arm, other)}
    if storage(arm.kv) == storage(other.kv) == "auto":
        return len(stored) == 1 or "auto" in stored
    return storage(arm.kv) == storage(other.kv)
