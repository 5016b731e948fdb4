"""The nine steps in order, run on one loaded model."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kvgate.core import InputError, MeasurementError, suggest
from kvgate.embedded.identities import exact, lossy
from kvgate.embedded.identities.backend import Backend
from kvgate.embedded.identities.memo import MEMO, Memo
from kvgate.embedded.identities.result import StepResult
from kvgate.embedded.identities.subject import Subject

_STEPS: Mapping[str, Callable[[Subject, StepResult], None]] = {
    "reference": exact.reference,
    "prefix": exact.prefix,
    "serialize": exact.serialize,
    "keep-all": exact.keep_all,
    "append": exact.append,
    "quantize": lossy.quantize,
    "evict": lossy.evict,
    "no-document": lossy.no_document,
    "memory": exact.memory,
}
STEPS: tuple[str, ...] = tuple(_STEPS)
_PLAIN_ONLY = "keep-all", "quantize", "evict", "no-document"


class Study:
    def __init__(self, backend: Backend[Any], memo: Memo = MEMO) -> None:
        self.subject = Subject(backend, memo)

    def run(self, step: str) -> StepResult:
        """Run one step. Its time includes any shared prefill that it is the first to need."""
        if step not in _STEPS:
            raise InputError(f"There is no cache identity {step!r}. {suggest(step, STEPS)}")
        subject, result, started = self.subject, StepResult(), time.perf_counter()
        if not subject.knows(subject.reference):
            raise MeasurementError(
                f"With the whole memo and a plain cache, {subject.backend.model} answered "
                f"{subject.reference.text!r}, not {subject.memo.answer!r}, so a lost fact would "
                "not show. Use a stronger, instruction-tuned model, or dtype float32."
            )
        _STEPS[step](subject, result)
        if step in _PLAIN_ONLY and not subject.is_plain:
            result.notes.append(f"This step starts from the plain cache, not {subject.backend.kv}.")
        result.show("time", time.perf_counter() - started, "s")
        return result
