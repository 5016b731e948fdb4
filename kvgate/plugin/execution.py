"""The side of a gate run where tests run, as on an xdist worker. Results leave on test reports."""

import signal
import threading
from collections.abc import Callable, Generator, Mapping
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import pytest

from kvgate.core import CellResult, KvgateError, one_line, printable, redact, suggest
from kvgate.core.text import without_home
from kvgate.plugin import collection, options, replay
from kvgate.plugin.collection import LeftOut
from kvgate.plugin.outcome import attach, junit_properties
from kvgate.plugin.progress import Progress
from kvgate.run.handles import ArmServer, Cell, ServerPool
from kvgate.run.measurement import Measurement
from kvgate.run.runner import Runner
from kvgate.run.selection import CellSpec, Selection
from kvgate.servers import Server
from kvgate.servers.settings import Censor
from kvgate.stats.verdict import Verdict
from kvgate.workloads.assertions import PlainTest


class Execution:
    """Serves the fixtures, and makes each test's outcome and its cell's verdict agree."""

    def __init__(self, config: pytest.Config) -> None:
        self.measurements: dict[str, Measurement] = {}
        self._runner: Runner | None = None
        self.left_out = LeftOut([], [])
        self.refusal: str | None = None
        """Why a worker's gates cannot run."""
        self._progress = Progress(config)
        self._arms: list[str] = []
        self._censors: list[Censor] = []
        self._finish_fixtures: Callable[[], None] = lambda: None
        self._current: Measurement | None = None
        self._unannounced: dict[str, CellResult] = {}
        self._open_test: PlainTest | None = None
        """Set while a plain test's body runs, when a report can only be a subtest's."""
        self._leases = 0
        self._leasing_fixtures: set[str] = set()

    def prepare(
        self, selection: Selection, specs: Mapping[pytest.Item, CellSpec], left_out: LeftOut
    ) -> None:
        self._runner = Runner(selection, list(specs.values()), self._progress)
        self.left_out = left_out
        self._arms = [arm.name for arm, _ in selection.pairs]
        self._censors = [Censor(arm) for pair in selection.pairs for arm in pair if arm.url]
        for item, spec in specs.items():
            measurement = self._runner.measurements[spec]
            measurement.result.rerun = collection.rerun_command(item, spec, selection)
            measurement.result.diagnose = collection.diagnose_command(spec, selection)
            if isinstance(spec.workload, PlainTest):
                measurement.result.test_id = item.nodeid
            self.measurements[item.nodeid] = measurement
            self._unannounced[item.nodeid] = measurement.result.model_copy()

    def take_unannounced(self) -> dict[str, CellResult]:
        """Return the run's cells, once. A controller learns of them from the first report."""
        cells = self._unannounced
        self._unannounced = {}
        return cells

    def cell(self) -> Cell:
        if isinstance(self._measurement.spec.workload, PlainTest):
            _fail_unnamed()
        return Cell(self._measurement)

    def arm_server(self, arm: str | None) -> ArmServer:
        return ArmServer(arm or self._measurement.spec.arm.name, self._lease)

    def server_pool(self) -> ServerPool:
        return ServerPool(self._arms, self._lease)

    def stop_servers(self) -> None:
        if self._runner:
            self._runner.stop_servers()

    @property
    def _measurement(self) -> Measurement:
        if self.refusal is not None:
            pytest.fail(self.refusal, pytrace=False)
        return self._current or _fail_unnamed()

    def _lease(self, name: str) -> Server:
        """A server that cannot be had makes the cell an ERROR, even if the test catches that."""
        __tracebackhide__ = True
        measurement = self._measurement
        result = measurement.result
        device = measurement.device
        arms = device.selection.arms_beside(measurement.spec.arm.name)
        try:
            if name not in arms:
                raise KvgateError(
                    f"{name!r} is no arm on this test's device. {suggest(name, arms)}"
                )
            server = device.pool.running.get(arms[name].key)
            # One that has died must not be replaced or stopped unseen.
            if server is None or server.post_mortem():
                device.leases.check_alive()
            (server,) = measurement.with_room(lambda: device.lease(measurement.spec, [arms[name]]))
            self._leases += 1
            result.servers[server.arm.key] = server.attestation
            if name in self._arms and not device.selection.profile.waiver(name, result.cell):
                result.waived = None  # another arm's waiver does not cover this one
            return server
        except KvgateError as error:
            cause = redact(str(error))
        finally:
            self._progress.clear()
        result.invalidate(cause)
        pytest.fail(printable(cause), pytrace=False)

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

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._current = self.measurements.get(nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.argname == "kv_server" and self._current:
            self._finish_fixtures = partial(fixturedef.finish, request)
        leases = self._leases
        value = yield
        if self._leases > leases:  # its later tests use that server with no lease of their own
            self._leasing_fixtures.add(fixturedef.argname)
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        """Fixtures built on an arm's server end before it stops, however wide their scope."""
        try:
            yield
            arm = collection.parameters(item).get("kv_server")
            if not (arm and nextitem and collection.parameters(nextitem).get("kv_server") == arm):
                self._finish_fixtures()
        finally:
            if self._current:
                self._current.device.stop_servers(keep_needed=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """A cell cannot be green by forgetting to measure or to assert."""
        __tracebackhide__ = True
        measurement = self._current
        if measurement is None:
            return (yield)
        if not measurement.result.unfinished:
            measurement.result.assert_passed()  # a retry plugin must not make a red cell green
        workload = measurement.spec.workload
        if isinstance(workload, PlainTest):
            if "kv_server" in options.fixtures_of(item):
                self._lease(measurement.spec.arm.name)
            yield from self._call_plain_test(item, measurement, workload)
        else:
            try:
                yield
            finally:
                self._progress.clear()
                replay.play(item, measurement.result)
            if not measurement.measured:
                measurement.result.invalidate("the gate never called kv_cell.measure().")
        return measurement.result.assert_passed()

    def _call_plain_test(
        self, item: pytest.Item, measurement: Measurement, test: PlainTest
    ) -> Generator[None]:
        __tracebackhide__ = True
        result = measurement.result
        failure = None
        self._open_test = test
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            failure = error
            test.failures.append(self._summary(pytest.ExceptionInfo.from_current()))
        finally:
            self._open_test = None
        fixtures = getattr(item, "fixturenames", ())
        has_leased = result.servers or self._leasing_fixtures.intersection(fixtures)
        if result.unfinished and not (has_leased or test.failures):
            result.invalidate("the test leased no server, so it proves nothing of an arm.")
        if result.unfinished:
            measurement.measure()
        # Its own traceback says more than kvgate could, unless the server was to blame.
        if failure and result.verdict is not Verdict.ERROR and not result.is_waived:
            raise failure

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        measurement = self.measurements.get(item.nodeid)
        if measurement is not None:
            self._make_inert(report)
        if self._open_test is not None:
            if call.excinfo:
                self._open_test.failures.append(self._summary(call.excinfo))
            if call.excinfo and self._measurement.result.waived:
                report.outcome = "skipped"
                report.wasxfail = "waived"
        elif measurement is not None and report.when == "setup" and report.passed:
            # If the worker dies in the call, this is all that the controller learns of the cell.
            attach(report, measurement.result, [], self.left_out, self.take_unannounced())
        elif measurement is not None and (report.when == "call" or not report.passed):
            result = measurement.result
            is_green = result.verdict is Verdict.PASS or (result.is_waived and report.failed)
            if call.excinfo and (is_green or result.unfinished):
                cause = self._summary(call.excinfo)
                result.invalidate(f"the test stopped in its {report.when} phase: {cause}")
            updates = measurement.updates if report.passed else []
            attach(report, result, updates, self.left_out, self.take_unannounced())
            item.user_properties += junit_properties(result)
        return report

    def _make_inert(self, report: pytest.TestReport) -> None:
        """A test's traceback and output can hold a server's reply as it came."""
        report.sections = [(title, self._safe(text)) for title, text in report.sections]
        text = report.longreprtext
        if report.failed and self._safe(text) != text:
            report.longrepr = self._safe(text)

    def _summary(self, failure: pytest.ExceptionInfo[BaseException]) -> str:
        return one_line(without_home(self._safe(failure.exconly(tryshort=True))), 300)

    def _safe(self, text: str) -> str:
        for censor in self._censors:
            text = censor(text)
        return printable(text)

    def pytest_unconfigure(self) -> None:
        if self._runner:
            self._runner.close()


def _fail_unnamed() -> NoReturn:
    pytest.fail("kvgate: take its fixtures as arguments of the test.", pytrace=False)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # While asyncio runs, its own handler cancels the requests. Raising here would land in one.
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)
