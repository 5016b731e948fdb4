"""The side of a run that collects gates and measures them. Results leave on test reports."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import threading
from collections.abc import Generator
from dataclasses import asdict
from types import FrameType
from typing import Any

import pytest

from kvgate.errors import InputError
from kvgate.files import typed_path
from kvgate.measure.bench import Bench
from kvgate.measure.cell import Cell
from kvgate.measure.measurement import Measurement
from kvgate.plugin import options
from kvgate.plugin.outcome import Outcome, attach, junit_properties
from kvgate.plugin.progress import Progress
from kvgate.plugin.replay import Replay
from kvgate.results import CellResult
from kvgate.selection import CellSpec, Flags, Selection
from kvgate.text import one_line, printable, remember_environment_secrets
from kvgate.workloads.base import Workload

_UNNAMED = (
    "under pytest-xdist, gates need a --kv* flag such as --kv-profile: without one the controller "
    "cannot know to keep a device's cells on one worker."
)


class GateRun:
    def __init__(self, config: pytest.Config) -> None:
        remember_environment_secrets()
        self._config, self._progress = config, Progress(config)
        self._outcome: Outcome | None = None
        self._is_worker = hasattr(config, "workerinput")
        self._refusal: str | None = None
        """Why a worker's gates cannot run. Only the controller may raise a usage error."""
        self.measurements: dict[str, Measurement] = {}
        self._replays: dict[str, Replay] = {}
        self._notes: list[str] = []
        self._unannounced: dict[str, CellResult] = {}
        """The run's cells, until a worker's first report has told the controller of them."""
        # A bad profile must not stop a run that collects gates and selects none of them.
        self._problems: dict[str, str] = {}
        self._selection: Selection | InputError
        flags = Flags(
            **options.typed_flags(config),
            update=options.is_updating(config),
            resume=config.option.kvgate_resume,
        )
        if flags.report and not config.option.collectonly and not self._is_worker:
            # Even a usage error must not leave an earlier run's green results behind.
            with contextlib.suppress(InputError, OSError):
                (typed_path(config.invocation_params.dir, flags.report) / "results.json").unlink()
        try:
            self._selection = Selection(flags, config.rootpath, config.invocation_params.dir)
        except InputError as error:
            self._selection = error

    def require_selection(self) -> Selection:
        """Make this a gate run."""
        if isinstance(self._selection, InputError):
            raise _usage(str(self._selection))
        if self._outcome is None and not self._is_worker:
            self._outcome = Outcome(self._config, self._selection)
            self._config.pluginmanager.register(self._outcome, "kvgate-outcome")
        return self._selection

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._outcome is not None and self._config.pluginmanager.hasplugin("dsession"):
            from kvgate.plugin.scheduling import check_workers

            try:
                note = check_workers(self._config, self.require_selection())
            except InputError as error:
                raise _usage(str(error)) from None
            self._outcome.distribute(note)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: object) -> object:
        from kvgate.plugin.scheduling import ByDevice

        return ByDevice(config, log, self.require_selection())

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        mark = metafunc.definition.get_closest_marker("kv_gate")
        workload = mark.kwargs.get("workload") if mark else None
        cells: list[CellSpec] = []
        try:
            if not (isinstance(workload, type) and issubclass(workload, Workload)):
                raise InputError(
                    f"{metafunc.definition.nodeid} uses kv_cell and names no workload. "
                    "Mark it with @pytest.mark.kv_gate(workload=YourWorkloadClass)."
                )
            if isinstance(self._selection, InputError):
                raise self._selection
            cells = self._selection.cells(workload)
        except InputError as error:
            self._problems[metafunc.definition.nodeid] = str(error)
        if cells:
            metafunc.parametrize("kv_cell", cells, ids=[cell.id for cell in cells], indirect=True)

    def cell(self, item: pytest.Item) -> Cell:
        if self._refusal is not None:
            pytest.fail(self._refusal, pytrace=False)
        if item.nodeid not in self.measurements:
            pytest.fail("kvgate: take kv_cell as an argument of the test.", pytrace=False)
        return Cell(self.measurements[item.nodeid])

    def stop_servers(self) -> None:
        for bench in {measurement.bench for measurement in self.measurements.values()}:
            bench.pool.keep_only(())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        for item in items if self._config.pluginmanager.hasplugin("benchmark") else ():
            if (
                isinstance(item, pytest.Function)
                and (spec := _spec(item))
                and spec.workload.is_timing
            ):
                self._replays[item.nodeid] = Replay(item, spec.workload.name)
        yield  # other plugins deselect and shuffle first
        gates = [item for item in items if "kv_cell" in getattr(item, "fixturenames", ())]
        try:
            if gates:
                self._arrange(items, gates)
        except pytest.UsageError as error:
            if not self._is_worker:
                raise
            self._refusal = str(error)
            self.measurements.clear()

    def _arrange(self, items: list[pytest.Item], gates: list[pytest.Item]) -> None:
        """Drop the gates that have no cell, and put the rest last, in their servers' order."""
        if self._is_worker and not options.has_kv_flag(self._config):
            raise _usage(_UNNAMED)
        selection = self.require_selection()
        for item in gates:
            if problem := self._problems.get(item.nodeid.partition("[")[0]):
                raise _usage(problem)
        specs = {item: spec for item in gates if (spec := _spec(item))}
        if cellless := [item for item in gates if item not in specs]:
            self._config.hook.pytest_deselected(items=cellless)
        for gate in dict.fromkeys(_gate_of(item) for item in gates):
            reasons = sorted(selection.left_out.get(gate, ()))
            if gate not in selection.profile.gates:
                reasons = [f"the {gate} gate, since the profile has no table for it"]
            self._notes += [f"not run: {reason}" for reason in reasons]
        ordered = sorted(specs, key=lambda item: selection.order(specs[item]))
        is_gate = set(gates)
        items[:] = [item for item in items if item not in is_gate] + ordered
        self._plan(selection, {item: specs[item] for item in ordered})

    def _plan(self, selection: Selection, specs: dict[pytest.Item, CellSpec]) -> None:
        devices: dict[int, tuple[Bench, list[Measurement]]] = {}
        for item, spec in specs.items():
            try:
                selection.check_budget(spec)
            except InputError as error:
                raise _usage(str(error)) from None
            if (slot := selection.slot(spec.arm.name)) not in devices:
                devices[slot] = Bench(selection, self._progress, slot), []
            bench, run = devices[slot]
            bench.cells_in_run = len(specs)
            run.append(Measurement(spec, bench, run, self._rerun(selection, item, spec)))
            self.measurements[item.nodeid] = run[-1]
        blanks = {nodeid: cell.result.model_copy() for nodeid, cell in self.measurements.items()}
        if self._outcome is None:
            self._unannounced = blanks
        else:
            self._outcome.expect(blanks)
            self._outcome.notes = self._notes

    def _rerun(self, selection: Selection, item: pytest.Item, spec: CellSpec) -> str:
        flags = asdict(selection.flags) | {
            "kv": spec.arm.name,
            "update": None,
            "resume": None,
        }
        flags["profile"] = selection.profile_flag
        words = [f"{options.flag_name(name)}={value}" for name, value in flags.items() if value]
        path = os.path.relpath(item.path, self._config.invocation_params.dir)
        test = f"{path}::{item.nodeid.partition('::')[2]}"
        return one_line(shlex.join(["pytest", test, *words]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Treat SIGTERM like Ctrl-C, so that a cancelled job stops its servers and reports."""
        ours = self.measurements and threading.current_thread() is threading.main_thread()
        if not ours or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return (yield)
        signal.signal(signal.SIGTERM, _interrupt)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """A gate cannot be green by forgetting to measure or to assert."""
        __tracebackhide__ = True
        try:
            yield
        finally:
            self._progress.clear()
            if replay := self._replays.get(item.nodeid):
                replay.play(self.measurements[item.nodeid].result)
        if measurement := self.measurements.get(item.nodeid):
            if not measurement.measured:
                measurement.result.invalidate("the gate never called kv_cell.measure().")
            measurement.result.assert_passed()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        measurement = self.measurements.get(item.nodeid)
        if measurement is not None and report.when == "setup" and report.passed:
            # If the worker dies in the call, this is all that the controller learns of the cell.
            attach(report, measurement.result, [], self._notes, self._unannounced)
            self._unannounced = {}
        elif measurement is not None and (report.when == "call" or not report.passed):
            result = measurement.result
            if call.excinfo and (result.verdict == "pass" or result.error == result.UNFINISHED):
                cause = one_line(call.excinfo.exconly(tryshort=True), 300)
                result.invalidate(f"the test stopped in its {report.when} phase: {cause}")
            attach(report, result, measurement.updates if report.passed else [], self._notes)
            item.user_properties += junit_properties(result)
        return report

    def pytest_unconfigure(self) -> None:
        self.stop_servers()


def _spec(item: pytest.Item) -> CellSpec | None:
    spec = getattr(item, "callspec", None)
    return spec.params.get("kv_cell") if spec else None


def _gate_of(item: pytest.Item) -> str:
    mark = item.get_closest_marker("kv_gate")
    assert mark is not None
    return str(mark.kwargs["workload"].gate)


def _usage(message: str) -> pytest.UsageError:
    return pytest.UsageError(f"kvgate: {printable(message)}")


def _interrupt(number: int, frame: FrameType | None) -> None:
    # While asyncio runs, its own handler cancels the requests. Raising here would land in one.
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)
