"""Choose how a cell's two servers share their device."""

from dataclasses import dataclass

from kvgate.profiles.schema import Profile
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers.device_sharing import can_swap, fit_together
from kvgate.servers.pool import Pool
from kvgate.workloads.base import ScoreWorkload

PAIRED = "paired"
ARM_FIRST = "arm first"
REFERENCE_FIRST = "reference first"
SWAPPED = "swapped"
ALTERNATING_STARTS = "alternating starts"


@dataclass(frozen=True)
class Turns:
    schedule: str
    fits_together: bool
    starts: int = 1
    """Over how many starts of each arm the samples are spread."""


def choose_turns(selection: Selection, spec: CellSpec, pool: Pool | None = None) -> Turns:
    """Without the device's `pool`, no server is halved."""
    together = pool.together if pool else selection.profile.together
    device = selection.device(spec.arm.name)
    sides = spec.reference, spec.arm
    fits = pool.fit(sides) if pool else fit_together(sides, selection.model, together, device)
    if spec.request.name != PAIRED or together:
        return Turns(spec.request.name, fits)
    if spec.quantity.is_interleaved:
        return _interleaved(selection.profile, spec, fits, can_swap(sides, together))
    has_one_url = bool(spec.arm.url) != bool(spec.reference.url)
    return Turns(PAIRED if fits and not has_one_url else REFERENCE_FIRST, fits)


def _interleaved(profile: Profile, spec: CellSpec, fits: bool, swaps: bool) -> Turns:
    can_restart = not (spec.arm.url or spec.reference.url)
    is_sampled = spec.workload.minimum_items(profile.alpha) != 1
    if profile.timing_starts > 1 and can_restart and is_sampled:
        return Turns(ALTERNATING_STARTS, fits, profile.timing_starts)
    if fits:
        return Turns(PAIRED, fits)
    return Turns(SWAPPED if profile.timing_starts == 1 and swaps else REFERENCE_FIRST, fits)


def may_ask_arm_first(selection: Selection, spec: CellSpec) -> bool:
    """A subclass of a gate may read the reference's replies, so it must ask for this itself."""
    request = spec.request
    is_asked_for = request.arm_first and "schedule" in vars(type(spec.workload))
    is_plain = request.name == PAIRED and isinstance(spec.workload, ScoreWorkload)
    needs_both = request.live_reference or request.needs_reference or request.control
    profile = selection.profile
    wants_both = profile.measure_reference or profile.full_budget or selection.flags.update
    return is_asked_for and is_plain and not (needs_both or wants_both)
