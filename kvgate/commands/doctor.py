"""`kvgate doctor`: check all that a selection needs, with no server started."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial

from kvgate.errors import KvgateError, MeasurementError
from kvgate.measure.measurement import Measurement
from kvgate.model import Model
from kvgate.plugin.collecting import add_selection_arguments, collect
from kvgate.profiles.schema import Arm
from kvgate.reports.figures import subject
from kvgate.servers import ENGINES, hardware
from kvgate.servers.launched import check_launchable, may_be_refused
from kvgate.servers.url import UrlServer
from kvgate.text import one_line, printable

Check = tuple[str, Callable[[], str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    cells = collect(args, lambda status: None)
    selection = cells[0].bench.selection
    print(one_line(subject(selection.profile.name, selection.engine, selection.model.label)))
    problems: set[str] = set()
    for what, check in _checks(cells):
        try:
            print(one_line(f"ok   {what}: {check()}"), flush=True)
        except KvgateError as error:
            cause = "as above" if str(error) in problems else str(error)
            problems.add(str(error))
            print(printable(f"MEND {what}: {cause}"), flush=True)
    print(f"{len(problems)} to mend." if problems else "Ready.")
    return 2 if problems else 0


def _checks(cells: list[Measurement]) -> Iterator[Check]:
    model = cells[0].bench.selection.model
    arms = {arm.key: arm for pair in cells[0].bench.selection.pairs for arm in pair}
    for key, arm in arms.items():
        yield f"engine of {key}", partial(_engine, arm, model)
    if launched := [arm for arm in arms.values() if arm.url is None]:
        yield "GPU", partial(_gpu, launched, cells[0].bench.selection.profile.devices)
    if not all(cell.spec.workload.is_timing for cell in cells):
        yield "model", lambda: f"{model.identity()['model']}, and its tokenizer loads"
    for cell in cells:
        yield f"data and baselines of {cell.result.cell} on {cell.result.arm}", partial(_cell, cell)


def _engine(arm: Arm, model: Model) -> str:
    if arm.url is not None:
        server = UrlServer(arm, arm.url, model)
        return "; ".join(["the URL answers", *server.notes()])
    check_launchable(arm, model)
    if may_be_refused(arm, model):
        raise MeasurementError(
            f"the installed {arm.engine} does not list the format {arm.kv!r}. Unless a plugin adds "
            f"it, set `executable` in [arms.{arm.name}] to a fork that has it."
        )
    unproved = "; only a start can show that it imports from its `source`" * bool(arm.source)
    return f"{arm.engine} is installed{unproved}"


def _gpu(arms: list[Arm], devices: list[str]) -> str:
    if name := hardware.gpu_name(None):
        for gpu in ",".join(devices).split(",") if devices else ():
            if gpu.isdecimal() and hardware.gpu_name(gpu) is None:
                raise MeasurementError(f"this machine has no GPU {gpu}. Correct `devices`.")
        return name
    if hardware.has_gpu():
        return "a GPU that nvidia-smi does not name"
    if any(ENGINES[arm.engine].needs_gpu(arm) for arm in arms):
        raise MeasurementError("none is visible. Check nvidia-smi, or use --kv-profile=cpu.")
    return "none, and none is needed"


def _cell(cell: Measurement) -> str:
    workload, stored = cell.spec.workload, cell.stored
    cell.check_ahead()
    if not workload.keeps_baselines:
        return f"{workload.budget} items"
    own = f"baseline of {stored.baseline.date}" if stored.baseline else "no baseline yet"
    return f"{workload.budget} items, {own}"
