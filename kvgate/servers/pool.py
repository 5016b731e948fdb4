import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvgate.core import MeasurementError, Model
from kvgate.core.files import slug
from kvgate.core.text import without_home
from kvgate.profiles.schema import Arm
from kvgate.servers.command import survey
from kvgate.servers.device_sharing import fit_together, own_share
from kvgate.servers.engines import ENGINES
from kvgate.servers.engines.base import Amendment
from kvgate.servers.installation import Installation
from kvgate.servers.launched import DiedAtStart, LaunchedServer, Refused
from kvgate.servers.needs import Needs
from kvgate.servers.pair.server import PairServer
from kvgate.servers.server import Server
from kvgate.servers.stand_in.store import stand_in_model
from kvgate.servers.start import Start
from kvgate.servers.url import UrlServer


class Cramped(MeasurementError):
    """A server could not start in the room that kvgate chose for it.

    One that runs out of memory later is never this: a second try would hide a leak.
    """

    def __init__(self, death: DiedAtStart, key: str) -> None:
        super().__init__(str(death))
        self.note = (
            f"{key} could not start on the share of the GPU that kvgate gave it, so the servers "
            "take turns from here on: set together = false to save that start"
        )


class Pool:
    """The session's servers. Each starts when first leased, and stays until its room is needed."""

    def __init__(
        self,
        model: Model,
        logs: Path,
        progress: Callable[[str], None],
        *,
        together: bool | None,
        device: str | None,
    ) -> None:
        self._model = model
        self._logs = logs
        self._progress = progress
        self.together = together
        self._device = device
        self.running: dict[str, Server] = {}
        self._refusals: dict[str, MeasurementError] = {}
        self._amendments: dict[str, list[Amendment]] = defaultdict(list)
        self._installed: dict[str, Installation] = {}
        self.needs = Needs()
        """Of every selected cell, since they share the servers."""
        self.may_sleep: set[str] = set()
        """The arms that a timing cell will swap."""
        self.sleep_refusal: str | None = None
        """Why they take turns after all."""
        self.halved: set[str] = set()
        """The arms that get half of the GPU, so that both sides of their cells fit."""
        self.meanwhile: Callable[[], None] = lambda: None
        """A little work, for each time that a start is found not to be over."""
        self.starts = 0
        self._overlaps_starts = True

    def lease(self, arms: Sequence[Arm], *, timed: bool = False) -> list[Server]:
        """Return a live server for each of `arms`, which must fit together."""
        self.start_ahead(arms, timed=timed)
        return [self._server(arm, arms, timed=timed) for arm in arms]

    def start_ahead(self, arms: Sequence[Arm], *, timed: bool) -> None:
        """Start those that can start at once. Unless they fit together, the last is left awake."""
        for arm in arms:
            self.check_not_refused(arm)
            server = self.running.get(arm.key)
            # Waking resets a quantized cache's scales, so one that has slept is only ever timed.
            if server and (server.post_mortem() or (server.has_slept and not timed)):
                self.running.pop(arm.key).stop()
        while True:
            new = [arm for arm in arms if not (arm.url or arm.key in self.running)]
            if not self._can_overlap(new):
                break
            self._start_at_once(new, arms, timed=timed)

    def check_not_refused(self, arm: Arm) -> None:
        """A server that could not start is not tried again: that would only cost time."""
        if arm.key in self._refusals:
            raise self._refusals[arm.key]

    def refusal(self, arm: Arm) -> str | None:
        """Say in a line why an arm's server could not start, if it could not."""
        error = self._refusals.get(arm.key)
        if isinstance(error, DiedAtStart):
            return without_home(error.causes[-1])
        return without_home(str(error).partition("\n")[0]) if error else None

    def installation(self, arm: Arm) -> Installation:
        if arm.name not in self._installed:
            self._installed[arm.name] = survey(arm)
        return self._installed[arm.name]

    def post_mortem(self, key: str, *, hung: bool) -> str | None:
        """After a failed request: say why the server died, and replace a dead or hung one."""
        server = self.running.get(key)
        if server is None or server.arm.url:
            self.running.pop(key, None)  # it may come back as another, so it is attested again
            return None
        sick = hung or server.endpoint.get("/health", timeout=2)[0] not in (200, 404)
        if hung:
            patience = 1
        elif sick:
            patience = 8  # vLLM takes some seconds to exit after its engine has died
        else:
            patience = 0
        cause = server.post_mortem(patience=patience)
        if cause or sick:
            self.running.pop(key).stop()
        return cause

    def keep_only(self, keys: Collection[str]) -> None:
        with ExitStack() as stopping:
            for key in self.running.keys() - keys:
                stopping.callback(self.running.pop(key).stop)

    def _server(self, arm: Arm, leased: Sequence[Arm], *, timed: bool) -> Server:
        self._make_room(arm, leased, timed=timed)
        if arm.key in self.running and (refusal := self.running[arm.key].wake()):
            self._give_up_sleep(f"{arm.key} did not wake: {refusal}")
        if arm.key not in self.running:
            self.running[arm.key] = self._start(arm)
        return self.running[arm.key]

    def fit(self, arms: Sequence[Arm]) -> bool:
        return fit_together(arms, self._model, self.together, self._device, self.halved)

    def take_turns(self) -> None:
        """Stop every server. From now on each runs alone, with the share that its arm declares."""
        self.keep_only(())
        self.together = False
        self.halved.clear()
        self.may_sleep.clear()
        self._refusals = {k: e for k, e in self._refusals.items() if not isinstance(e, Cramped)}

    def _make_room(self, arm: Arm, leased: Sequence[Arm], *, timed: bool) -> None:
        needed = {each.key: each for each in (leased if self.fit(leased) else [arm])}
        others = [s for key, s in self.running.items() if key not in needed and not s.arm.url]
        if arm.url or self.fit([*needed.values(), *(server.arm for server in others)]):
            return
        # Even asleep a server holds some of the device, so only one may.
        keys = [server.arm.key for server in others]
        sleeper = next((key for key in keys if timed and self._sleeps(key)), None)
        self.keep_only({sleeper or "", *self.running.keys() - keys})
        if sleeper and not self.running[sleeper].is_asleep:
            self._progress(f"putting {sleeper} to sleep")
            if refusal := self.running[sleeper].sleep():
                self.running.pop(sleeper).stop()
                self._give_up_sleep(f"{sleeper} did not sleep: {refusal}")

    def _sleeps(self, key: str) -> bool:
        return key in self.may_sleep and self.sleep_refusal is None

    def _give_up_sleep(self, why: str) -> None:
        self.sleep_refusal = why
        self.keep_only({key for key, server in self.running.items() if not server.is_asleep})

    def _can_overlap(self, arms: Sequence[Arm]) -> bool:
        is_wanted = self.fit(arms) or all(self._sleeps(arm.key) for arm in arms)
        is_possible = all(ENGINES[arm.engine].starts_at_once(arm) for arm in arms)
        return len(arms) > 1 and self._overlaps_starts and is_wanted and is_possible

    def _start_at_once(self, arms: Sequence[Arm], leased: Sequence[Arm], *, timed: bool) -> None:
        """After a failure they start one by one, which shows whether it was the arm's own."""
        in_turn = self.needs.exact_capacity or not self.fit(arms)
        self._make_room(arms[0], leased, timed=timed)
        with ExitStack() as stopping:
            try:
                servers = []
                for arm in arms:
                    waits = in_turn and arm is not arms[0]
                    start = Start(self._sleeps(arm.key), True, waits, beside=not in_turn)
                    servers.append(self._launch(arm, start))
                    stopping.callback(self._stop_unless_running, servers[-1])
                for arm, server in zip(arms, servers, strict=True):
                    self._make_room(arm, leased, timed=timed)
                    server.finish_start()
                    self.running[arm.key] = server
            except Refused as refusal:
                self._amendments[arm.key].append(refusal.amendment)
            except MeasurementError:
                self._overlaps_starts = False
                # One that did not wait its turn has changed the size of the other's pool.
                self.keep_only(self.running.keys() - {arm.key for arm in arms})

    def _stop_unless_running(self, server: Server) -> None:
        if self.running.get(server.arm.key) is not server:
            server.stop()

    def _start(self, arm: Arm) -> Server:
        if arm.url is not None:
            return UrlServer(arm, arm.url, self._model)
        start = Start(sleeps=self._sleeps(arm.key))
        try:
            return self._launch(arm, start)
        except Refused as refusal:
            self._amendments[arm.key].append(refusal.amendment)
        except MeasurementError as error:
            if not start.sleeps:
                raise self._refuse(arm, error) from None
            self._give_up_sleep(f"{arm.key} did not start in sleep mode")
        return self._start(arm)

    def _refuse(self, arm: Arm, error: MeasurementError) -> MeasurementError:
        crowding = self.crowding(arm.key)
        error.args = (f"{error}{crowding}",)
        if crowding and isinstance(error, DiedAtStart) and error.may_be_cramped:
            error = Cramped(error, arm.key)
        self._refusals[arm.key] = error
        return error

    def crowding(self, key: str) -> str:
        """Return a line of advice for a server's death, unless it had the device to itself."""
        if key in self.halved:
            return "\nIt had half of the GPU. If it lacks memory, set together = false."
        beside = [other for other, server in self.running.items() if not server.arm.url]
        hint = f"\nIf it lacks memory beside {', '.join(beside)}, set together = false."
        return hint if beside else ""

    def _launch(self, arm: Arm, start: Start) -> LaunchedServer | PairServer:
        # Attestation reads the log, so it must hold this launch and no other.
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        log = self._logs / f"{slug(arm.key)}-{stamp}.log"
        tick = partial(self._while_starting, arm)
        self._tell_of_start(arm, "")
        self.starts += 1
        amendments = self._amendments[arm.key]
        launch = amendments[-1].arm if amendments else ENGINES[arm.engine].equip(arm, self.needs)
        model = self._model
        if arm.stand_in:
            model = stand_in_model(model, arm.stand_in, lambda: self.installation(arm).python)
        if self.together is None:
            start = replace(start, share=own_share(arm, model, self._device, self.halved))
        kind = PairServer if arm.prefill else LaunchedServer
        server = kind(launch, model, log, tick, self._device, self.needs, start)
        server.amendments = [amendment.note for amendment in amendments]
        return server

    def _tell_of_start(self, arm: Arm, step: str) -> None:
        status = f"starting {arm.engine} for {arm.key}"
        self._progress(f"{status}: {step}" if step else status)

    def _while_starting(self, arm: Arm, step: str) -> None:
        self._tell_of_start(arm, step)
        self.meanwhile()
