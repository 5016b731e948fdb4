"""What the baselines hold for a cell, and so which sides of it must be measured now."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kvgate.baselines import Baseline, baseline_path, read_baseline
from kvgate.client import GREEDY
from kvgate.errors import InputError, MeasurementError
from kvgate.files import NewerFormatError, slug
from kvgate.observations import Observation
from kvgate.profiles.schema import Arm
from kvgate.selection import CellSpec, Selection
from kvgate.servers.hardware import machine_name
from kvgate.text import is_secret_name

_REMEDY = (
    "Restore it from git, or if the change is meant, measure it again with --update-baselines. "
    "To leave it aside, pass another folder with --kv-baselines."
)


class Stored:
    def __init__(self, selection: Selection, spec: CellSpec, device: str | None = None) -> None:
        self._selection, self._spec, self._device = selection, spec, device
        profile, updating = selection.profile, selection.flags.update
        self.updating = updating
        if not spec.workload.keeps_baselines:
            self._stand_alone()
            return
        model, timing = selection.model, spec.workload.is_timing
        self._identity = (model.shape() if timing else model.identity()) | spec.workload.identity()
        own = self._own = self._read(spec.arm)
        self.baseline = None if updating else own
        """The arm's own, for the regression check."""
        if profile.require_baselines and own is None and not updating:
            raise MeasurementError(
                f"the profile {profile.name} requires a baseline, and {self.path(spec.arm)} does "
                "not exist. Measure it with --update-baselines, and commit it."
            )
        # For an arm that is its own reference, the regression check is the effect check.
        is_own = spec.arm.name == spec.reference.name and not selection.names_reference
        self.reference = (
            None if is_own and (own or updating) and spec.workload.stands_alone else spec.reference
        )
        """The arm in the effect check."""
        live = (
            spec.workload.measures_reference
            or is_own
            or selection.names_reference
            or profile.measure_reference
            # Its own cell is replacing its baseline, perhaps on another worker.
            or (updating and any(arm.name == spec.reference.name for arm, _ in selection.pairs))
        )
        self.committed = None if live else self._read(spec.reference)
        """The reference's, if its scores serve in place of measuring it."""
        self.renews_reference = updating and not live and self.committed is None

    def _stand_alone(self) -> None:
        """A workload with a control of its own has no baselines and no reference arm."""
        workload, reference = self._spec.workload, self._spec.reference
        known = self._selection.model.identity() if workload.needs_server else {}
        self._identity = known | {"settings": workload.settings.model_dump()}
        self._own = self.baseline = self.committed = None
        self.reference = reference if reference.variant else None
        self.renews_reference = False

    def sides(self) -> list[Arm]:
        """Return the arms that a usual run must measure."""
        if not self._spec.workload.needs_server:
            return []
        live = self.reference is not None and self.committed is None
        return [self._spec.reference, self._spec.arm] if live else [self._spec.arm]

    def differences(self) -> list[float]:
        """Return the arm's baseline minus the reference's, item by item."""
        own, theirs = self._own, self.committed or self._read(self._spec.reference)
        if own is None or theirs is None or own.arm == theirs.arm:
            return []
        return [s.value - theirs.by_id[s.id].value for s in own.items if s.id in theirs.by_id]

    def path(self, arm: Arm) -> Path:
        selection, cell = self._selection, self._spec.workload.name
        if self._spec.workload.is_timing:
            arm_device = arm.env.get("CUDA_VISIBLE_DEVICES", self._device)
            cell += "@url" if arm.url else f"@{slug(machine_name(arm_device))}"
        return baseline_path(selection.baselines, selection.profile.name, arm.name, cell)

    def identity(self, arm: Arm) -> dict[str, Any]:
        body = {name: value for name, value in arm.extra_body.items() if not is_secret_name(name)}
        return self._identity | {"sampling": GREEDY | body}

    def baseline_items(self) -> int:
        """Count the items, from the first, that the arm's baseline holds."""
        workload, held = self._spec.workload, self.baseline.by_id if self.baseline else {}
        absent = (n for n in range(workload.budget) if workload.item_id(n) not in held)
        return next(absent, workload.budget)

    def check_prompt(self, arm: Arm, stored: Observation | None, fresh: Observation) -> None:
        if stored is not None and stored.prompt != fresh.prompt:
            raise MeasurementError(
                f"the baseline {self.path(arm)}: stale: it was made with other 'prompts' "
                f"(item {fresh.id} differs). {_REMEDY}"
            )

    def _read(self, arm: Arm) -> Baseline | None:
        path, workload = self.path(arm), self._spec.workload
        if not workload.keeps_baselines or not path.exists():
            return None
        try:
            baseline = read_baseline(path)
            baseline.check_identity(path, arm.name, workload.name, self.identity(arm))
            ids = {workload.item_id(n) for n in range(min(baseline.count, workload.budget))}
            if missing := sorted(ids - baseline.by_id.keys()):
                raise InputError(f"{path}: stale or damaged: it lacks the item {missing[0]}.")
        except NewerFormatError as error:
            raise MeasurementError(f"the baseline {error}") from None
        except InputError as error:
            if self._selection.flags.update:
                return None
            raise MeasurementError(f"the baseline {error} {_REMEDY}") from None
        if self._selection.flags.update and baseline.count < workload.budget:
            return None
        return baseline
