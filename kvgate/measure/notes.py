"""What a reader must know beside a cell's verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kvgate.measure.stored import Stored
from kvgate.results import Row
from kvgate.selection import CellSpec
from kvgate.servers.attestation import Attestation, storage


def on_baselines(spec: CellSpec, stored: Stored, found: Attestation | None) -> Iterator[str]:
    if stored.committed:
        made = stored.committed.provenance
        plugin = f" with the plugin {made.kv_plugin}" if made.kv_plugin else ""
        yield (
            f"{spec.reference.name} was not run: its scores are the baseline of "
            f"{stored.committed.date} ({made.engine} {made.version or ''}{plugin}, {made.hardware})"
        )
    if stored.baseline is None:
        if spec.workload.keeps_baselines and not stored.updating:
            yield f"{spec.arm.name} has no baseline, so no regression check was made"
        return
    if spec.workload.is_timing and spec.arm.url:
        yield "unverified: a URL does not show whether its hardware is that of the baseline"
    if found and (changes := found.differences(stored.baseline.provenance)):
        yield f"{spec.arm.name} since its baseline of {stored.baseline.date}: {'; '.join(changes)}"
    if stored.baseline.count < spec.workload.budget:
        yield (
            f"the baseline of {spec.arm.name} has only {stored.baseline.count} items, which caps "
            "the regression check: for more, run --update-baselines with the larger budget"
        )


def on_sides(spec: CellSpec, ours: Attestation | None, theirs: Attestation | None) -> Iterator[str]:
    arm, reference = spec.arm, spec.reference
    if theirs and arm.url and arm.url == reference.url:
        yield "both sides are one server, so the effect check measures only its noise"
    backends = [found.backend for found in (theirs, ours) if found and found.backend]
    if len(set(backends)) == 2 and storage(arm.kv) != storage(reference.kv):
        yield (
            f"{arm.name} differs from {reference.name} in kernel ({' -> '.join(backends)}) as well "
            "as in format: to tell them apart, give it a reference on its own kernel"
        )


def on_cut_replies(spec: CellSpec, rows: Sequence[Row]) -> Iterator[str]:
    for arm, side in ((spec.arm, "arm"), (spec.reference, "reference")):
        finishes = [seen.finish for row in rows if (seen := getattr(row, side))]
        if cut := finishes.count("length"):
            yield f"{cut} of {len(rows)} replies of {arm.key} were cut off at the token limit"


def on_starts(spec: CellSpec, starts: int, *, together: bool) -> Iterator[str]:
    if starts > 1:
        yield f"each arm was started {starts} times in turn; bounds are on the per-start medians"
    elif spec.workload.is_timing and not together and spec.workload.budget > 1:
        yield (
            "each arm was started once and timed in turn, so the verdict holds for those two "
            "starts; set timing_starts = 4 to cover the luck of a start"
        )
