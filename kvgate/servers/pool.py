import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

from kvgate.core import MeasurementError, Model
from kvgate.core.files import slug
from kvgate.profiles.schema import Arm
from kvgate.servers.engines import ENGINES
from kvgate.servers.engines.base import Amendment
from kvgate.servers.installation import Installation
from kvgate.servers.launched import LaunchedServer, Refused, survey
from kvgate.servers.needs import Needs
from kvgate.servers.server import Server
from kvgate.servers.url import UrlServer


class Pool:
    """The session's servers. Each starts when first leased, and stays until its room is needed."""

    def __init__(
        self,
        model: Model,
        logs: Path,
        progress: Callable[[str], None],
        *,
        together: bool,
        device: str | None,
    ) -> None:
        self._model = model
        self._logs = logs
        self._progress = progress
        self._together = together
        self._device = device
        self.running: dict[str, Server] = {}
        self._refusals: dict[str, str] = {}
        self._amendments: dict[str, list[Amendment]] = defaultdict(list)
        self._installed: dict[str, Installation] = {}
        self.needs = Needs()
        """Of every selected cell, since they share the servers."""

    def lease(self, arms: Sequence[Arm]) -> list[Server]:
        """Return a live server for each of `arms`, which must fit together."""
        for arm in arms:
            self.check_not_refused(arm)
        if not self._together and any(arm.url is None for arm in arms):
            self.keep_only({arm.key for arm in arms})
        return [self._server(arm) for arm in arms]

    def check_not_refused(self, arm: Arm) -> None:
        """A server that could not start is not tried again: that would only cost time."""
        if arm.key in self._refusals:
            raise MeasurementError(self._refusals[arm.key])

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
        # vLLM takes some seconds to exit after its engine has died.
        cause = server.post_mortem(patience=(1 if hung else 8) if sick else 0)
        if cause or sick:
            self.running.pop(key).stop()
        return cause

    def keep_only(self, keys: Collection[str]) -> None:
        with ExitStack() as stopping:
            for key in self.running.keys() - keys:
                stopping.callback(self.running.pop(key).stop)

    def _server(self, arm: Arm) -> Server:
        if arm.key in self.running and self.running[arm.key].post_mortem():
            self.running.pop(arm.key).stop()
        if arm.key not in self.running:
            self.running[arm.key] = self._start(arm)
        return self.running[arm.key]

    def _start(self, arm: Arm) -> Server:
        if arm.url is not None:
            return UrlServer(arm, arm.url, self._model)
        # Attestation reads the log, so it must hold this launch and no other.
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        log = self._logs / f"{slug(arm.key)}-{stamp}.log"
        status = f"starting {arm.engine} for {arm.key}"
        self._progress(status)
        amendments = self._amendments[arm.key]
        launch = amendments[-1].arm if amendments else ENGINES[arm.engine].equip(arm, self.needs)
        try:
            server = LaunchedServer(
                launch, self._model, log, lambda: self._progress(status), self._device, self.needs
            )
        except Refused as refusal:
            amendments.append(refusal.amendment)
            return self._start(arm)
        except MeasurementError as error:
            self._refusals[arm.key] = str(error)
            raise
        server.amendments = [amendment.note for amendment in amendments]
        return server
