"""Where one cell's baselines lie, and whether they fit this run."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kvgate.core import hardware
from kvgate.core.attestation import Attestation
from kvgate.core.errors import InputError, MeasurementError
from kvgate.core.files import NewerFormatError, slug
from kvgate.core.observations import Observation
from kvgate.core.text import is_secret_name
from kvgate.profiles.schema import Arm
from kvgate.run.baselines import STORED_TEXT, Baseline, read_baseline
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers.client import GREEDY

_REMEDY = (
    "Restore it from git, or if the change is meant, measure it again with --update-baselines. "
    "To leave it aside, pass an empty folder with --kv-baselines."
)


class CellBaselines:
    """Finds, reads and makes the baseline of either side of a cell."""

    def __init__(self, selection: Selection, spec: CellSpec) -> None:
        self._selection = selection
        self._spec = spec
        self._workload = workload = spec.workload
        model = selection.model
        if spec.request.baselines:
            subject = model.shape() if spec.request.timed else model.identity()
            self._identity = subject | workload.identity()
        else:
            subject = model.identity() if spec.needs_tokenizer else {}
            self._identity = subject | {"settings": workload.settings.model_dump()}

    def path(self, arm: Arm) -> Path:
        cell = self._workload.name
        if self._spec.request.timed:
            gpus = arm.env.get("CUDA_VISIBLE_DEVICES", self._selection.device(self._spec.arm.name))
            cell += "@url" if arm.url else f"@{slug(hardware.machine_name(gpus))}"
        return self._selection.baselines / self._selection.profile.name / arm.name / f"{cell}.json"

    def identity(self, arm: Arm) -> dict[str, Any]:
        """Return what must be equal in a baseline or a journal for it to be used."""
        body = {name: value for name, value in arm.extra_body.items() if not is_secret_name(name)}
        return self._identity | {"sampling": GREEDY | body}

    def read(self, arm: Arm) -> Baseline | None:
        """An update replaces a stale or short baseline. Any other run refuses a stale one."""
        path = self.path(arm)
        workload = self._workload
        updating = self._selection.flags.update
        if not self._spec.request.baselines or not path.exists():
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
            if updating:
                return None
            raise MeasurementError(f"the baseline {error} {_REMEDY}") from None
        return None if updating and baseline.count < workload.budget else baseline

    def would_shrink(self, arm: Arm) -> int:
        """Return the size of a baseline that an update would cut, though its budget is not cut."""
        with suppress(InputError):
            held = read_baseline(self.path(arm)).count
            # The reference's baseline also serves arms whose budget is larger than this one's.
            due = self._spec.declared_items if arm is self._spec.arm else held
            return held if min(held, due) > self._workload.settings.items else 0
        return 0

    def check_prompt(self, arm: Arm, stored: Observation | None, fresh: Observation) -> None:
        if stored is not None and stored.prompt != fresh.prompt:
            raise MeasurementError(
                f"the baseline {self.path(arm)}: stale: it was made with other 'prompts' "
                f"(item {fresh.id} differs). {_REMEDY}"
            )

    def make(self, arm: Arm, provenance: Attestation, seen: Sequence[Observation]) -> Baseline:
        return Baseline(
            arm=arm.name,
            cell=self._workload.name,
            identity=self.identity(arm),
            provenance=provenance,
            date=datetime.now(UTC).date().isoformat(),
            count=len(seen),
            items=[observation.clipped(STORED_TEXT) for observation in seen],
        )
