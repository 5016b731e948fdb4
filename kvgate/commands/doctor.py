"""`kvgate doctor`: check all that a selection needs, with no server started."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

from kvgate.commands.collecting import add_selection_arguments, collect
from kvgate.core import KvgateError, MeasurementError, Model, hardware, one_line, printable
from kvgate.profiles.schema import Arm
from kvgate.reports.figures import describe_server, subject
from kvgate.run.measurement import Measurement
from kvgate.servers.attestation import served_by_plugin
from kvgate.servers.engines import ENGINES
from kvgate.servers.launched import check_launchable
from kvgate.servers.pool import Pool
from kvgate.servers.url import UrlServer

Check = tuple[str, Callable[[], str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    cells = collect(args, lambda status: None)
    selection = cells[0].device.selection
    print(one_line(subject(selection.profile.name, selection.engine, selection.model.label)))
    problems: set[str] = set()
    for what, check in _checks(cells):
        try:
            print(printable(f"ok   {what}: {check()}"), flush=True)
        except KvgateError as error:
            cause = "as above" if str(error) in problems else str(error)
            problems.add(str(error))
            print(printable(f"FIX  {what}: {cause}"), flush=True)
    print(f"{len(problems)} to fix." if problems else "Ready.")
    return 2 if problems else 0


def _checks(cells: list[Measurement]) -> Iterator[Check]:
    selection = cells[0].device.selection
    model = selection.model
    pool = cells[0].device.pool
    arms = {arm.key: arm for pair in selection.pairs for arm in pair}
    for key, arm in arms.items():
        yield f"engine of {key}", partial(_engine, arm, model, pool)
    if launched := [arm for arm in arms.values() if arm.url is None]:
        yield "GPU", partial(_gpu, launched, selection.profile.devices)
    if any(cell.spec.needs_tokenizer or cell.spec.request.in_process for cell in cells):
        yield "model", lambda: f"{model.identity()['model']}, and its tokenizer loads"
    for cell in cells:
        yield f"{cell.result.cell} on {cell.result.arm}", partial(_cell, cell)


def _engine(arm: Arm, model: Model, pool: Pool) -> str:
    if arm.url is not None:
        server = UrlServer(arm, arm.url, model)
        return "; ".join(["the URL answers", describe_server(server.attestation), *server.notes()])
    check_launchable(arm, model)
    installed = pool.installation(arm)
    name = f"{arm.engine} {installed.version or '(version unknown)'}"
    formats = ", ".join(installed.formats) or "unknown"
    if installed.lacks(arm.kv):
        raise MeasurementError(f"{name} has {formats}.\n{ENGINES[arm.engine].how_to_add(arm)}")
    lines = [name, f"its formats: {formats}"]
    added = {kv: plugin for kv, plugin in installed.plugins.items() if kv not in installed.formats}
    for plugin in dict.fromkeys(added.values()):
        names = ", ".join(kv for kv in added if added[kv] == plugin)
        lines.append(f"the plugin {plugin.name} adds, if it knows this version: {names}")
    if arm.source and arm.kv in added:
        raise MeasurementError(served_by_plugin(arm, added[arm.kv].name))
    if arm.source:
        lines.append("only a start can show that it imports from its `source`")
    return "\n       ".join(lines)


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
    plan = cell.device.plan(cell.spec)
    cell.device.check(plan)
    parts = [f"{plan.workload.budget} items"]
    if plan.request.baselines:
        own = plan.own_baseline
        parts.append(f"baseline of {own.date}" if own else "no baseline yet")
    if plan.sides and plan.arm.url is None:
        parts.append(f"will use {plan.workload.uses(cell.device.pool.installation(plan.arm))}")
    return ", ".join(parts)
