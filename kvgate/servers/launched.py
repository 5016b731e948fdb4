import contextlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvgate.core import hardware
from kvgate.core.attestation import Attestation
from kvgate.core.errors import MeasurementError
from kvgate.core.model import Model
from kvgate.profiles.schema import Arm
from kvgate.servers import logs
from kvgate.servers.attestation import check_arm, storage
from kvgate.servers.chunks import ChunkRecords
from kvgate.servers.command import (
    arm_flags,
    command_line,
    declared_source,
    environment,
    find_engine,
    own_environment,
    survey,
)
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines import ENGINES
from kvgate.servers.engines.base import STORE, Amendment
from kvgate.servers.installation import Installation
from kvgate.servers.needs import NO_NEEDS, Needs
from kvgate.servers.process import ServerProcess, free_port
from kvgate.servers.server import Server, card_facts
from kvgate.servers.settings import storable_flags
from kvgate.servers.source import SourceWitness
from kvgate.servers.start import ALONE, Start

_TURN = "turn"
_ENGINE_VARIABLE = re.compile(
    r"VLLM_|SGLANG_|LLAMA_|GGML_|CUDA_|CUBLAS|NCCL_|ROCM_|HIP_|(PY)?TORCH|FLASH|TRITON|OMP_|LD_|PYTHONPATH$"
)


class Refused(MeasurementError):
    """A start failed for something that the arm can do without."""

    def __init__(self, message: str, amendment: Amendment, log: str) -> None:
        super().__init__(message)
        self.amendment = amendment
        self.log = log


class DiedAtStart(MeasurementError):
    """The server's own process has ended before it was ready."""

    def __init__(self, message: str, causes: list[str]) -> None:
        super().__init__(message)
        self.causes = causes
        """The errors in its log."""
        self.may_be_cramped = False
        """It lacked memory, and kvgate has chosen its share of the GPU."""


@dataclass(frozen=True)
class Shared:
    """What the servers of one arm have in common."""

    served_name: str
    store: Path


class LaunchedServer(Server):
    """A server that kvgate starts, waits for, attests and stops."""

    def __init__(
        self,
        arm: Arm,
        model: Model,
        log: Path,
        tick: Callable[[str], None],
        device: str | None = None,
        needs: Needs = NO_NEEDS,
        start: Start = ALONE,
        shared: Shared | None = None,
    ) -> None:
        """A start that overlaps another's only begins here, and ends in `finish_start`.

        While it starts, `tick` is called again and again with its last step, if that is known.
        """
        super().__init__(arm)
        self.start = start
        self.model = model
        self._tick = tick
        self._device = device
        self._needs = needs
        self._second: LaunchedServer | None = None
        self.amendments: list[str] = []
        self._engine = ENGINES[arm.engine]
        self._source = declared_source(arm)
        # The unique name proves that the server which answers on the port is this one.
        port = free_port()
        served_name = shared.served_name if shared else f"kvgate-{arm.name}-{secrets.token_hex(4)}"
        self.endpoint = Endpoint(f"http://127.0.0.1:{port}", served_name)
        launch = self._engine.for_launch(arm)
        command = command_line(launch, model, port, served_name)
        self._env = env = environment(launch, needs)
        if device is not None and "CUDA_VISIBLE_DEVICES" not in arm.env:
            env["CUDA_VISIBLE_DEVICES"] = device
        command[0] = find_engine(arm, command[0], env)
        # It starts in an empty folder, since a checkout's `vllm/` would shadow the import.
        self.folder = self._folder = Path(tempfile.mkdtemp(prefix="kvgate-server-"))
        self.shared = shared or Shared(served_name, self._folder / "store")
        self._closing = contextlib.ExitStack()
        self._closing.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._witness = SourceWitness(self._engine.package or "", self._folder, arm.tree)
        flags, variables = self._engine.start_settings(arm, start, self._folder / _TURN)
        hooked = self._witness.environment(env | variables | {STORE: f"${STORE}"})
        self._command = [self._with_store(word) for word in command + flags]
        self._variables = {name: self._with_store(value) for name, value in hooked.items()}
        try:
            self.shared.store.mkdir(exist_ok=True)
            self.log = logs.ServerLog(log, self.censor)
            self._closing.callback(self.log.close)
            self._running = self._closing.enter_context(contextlib.ExitStack())
            self._begin_process()
        except OSError as error:
            self.stop()
            raise MeasurementError(f"the server for {arm.key} cannot be started: {error}") from None
        if not start.overlaps:
            self.finish_start()

    def finish_start(self) -> None:
        try:
            (self._folder / _TURN).touch()
            card = self._wait_until_ready(self._tick)
            if not self._engine.kept_to(self.arm, self.start, self.log.read()):
                raise MeasurementError(
                    f"the server for {self.arm.key} cannot start beside another."
                )
            self.attestation = self.attest(card, self.model, self._env)
            self.dialect = self._engine.dialect(self.endpoint)
        except BaseException:
            self.stop()
            raise

    def _with_store(self, text: str) -> str:
        return text.replace(f"${STORE}", str(self.shared.store))

    def _begin_process(self) -> None:
        self._process = ServerProcess(self._command, self._variables, self._folder, self.log.raw)
        self._running.callback(self._process.stop)

    def restart(self) -> None:
        """Stop it and start it again, at the same address and with its store kept."""
        self._running.close()
        self._begin_process()
        self._wait_until_ready(self._tick)

    def second(self) -> "LaunchedServer":
        """Return another server like it on the same store, which stops when this one does."""
        if self._second is None:
            arm = self.arm.model_copy(update={"role": "second"})
            log = self.log.path.with_stem(f"{self.log.path.stem}-second")
            self._second = LaunchedServer(
                arm, self.model, log, self._tick, self._device, self._needs, ALONE, self.shared
            )
            self._closing.callback(self._second.stop)
        return self._second

    def post_mortem(self, patience: float = 0) -> str | None:
        if ending := self._process.ending(patience):
            return self._with_log(f"the server for {self.arm.key} {ending}")
        return self._second.post_mortem() if self._second else None

    def log_size(self) -> int:
        return self.log.size

    def log_tail(self, since: int = 0) -> str:
        return self.censor(self.log.tail(since))

    def sleep(self) -> str | None:
        refusal = self._engine.sleep(self.arm, self.endpoint, self.log.read())
        self.is_asleep = self.has_slept = refusal is None
        return refusal

    def wake(self) -> str | None:
        refusal = self._engine.wake(self.arm, self.endpoint) if self.is_asleep else None
        self.is_asleep = refusal is not None
        return refusal

    def chunk_records(self) -> ChunkRecords:
        return self._engine.chunk_records(self.arm, self.log)

    def configuration(self) -> object:
        own = own_environment(self.arm)
        inherited = {k: v for k, v in os.environ.items() if _ENGINE_VARIABLE.match(k)}
        plugins = self._installed.plugins.values() if self.attestation.kv_plugin else ()
        stamps = self._witness.stamps(*{plugin.folder for plugin in plugins})
        launch = self.arm.executable, arm_flags(self.arm), inherited | own, stamps
        return super().configuration(), launch

    def notes(self) -> list[str]:
        notes = list(self.amendments)
        if share := self.attestation.pool_share:
            notes.append(f"started with a memory share of {share}, so that both sides fit")
        return [f"{self.arm.key} was {note}" for note in notes]

    @cached_property
    def _installed(self) -> Installation:
        return survey(self.arm)

    def stop(self) -> None:
        self._closing.close()

    def _wait_until_ready(self, tick: Callable[[str], None]) -> dict[str, object]:
        deadline = time.monotonic() + self.arm.startup_timeout
        while True:
            self._check_source(ready=False)
            if self._is_serving() and (card := self.endpoint.models().get(self.endpoint.model)):
                return card
            if cause := self.post_mortem(patience=0.1):
                log = self.log.read()
                if amendment := self._engine.amend(self.arm, log):
                    raise Refused(cause, amendment, log)
                fix = self._engine.explain_death(self.arm, log, self._formats())
                causes = logs.causes_in(self.log_tail())
                death = DiedAtStart(f"{fix}\n{cause}" if fix else cause, causes)
                uncensored = logs.causes_in(self.log.tail())
                if self.start.share and any(map(self._engine.asks_for_memory, uncensored)):
                    death.may_be_cramped = True
                raise death
            if time.monotonic() > deadline:
                raise MeasurementError(
                    self._with_log(
                        f"the server for {self.arm.key} was not ready within "
                        f"{self.arm.startup_timeout:g} s. If it is only slow, raise "
                        "server.startup_timeout"
                    )
                )
            tick(self._engine.start_step(self.log.read()))

    def _is_serving(self) -> bool:
        # vLLM accepts connections while it loads, and leaves them waiting.
        return self.endpoint.get(self._engine.ready_route, timeout=1)[0] == 200

    def attest(self, card: dict[str, object], model: Model, env: dict[str, str]) -> Attestation:
        self._check_source(ready=True)
        facts = self._engine.facts(self.endpoint, self.log.read())
        found = Attestation(engine=self.arm.engine, flags=storable_flags(self.arm))
        found = found.with_facts(card_facts(card)).with_facts(facts | self._witness.facts())
        if found.model not in (None, model.name):
            raise MeasurementError(
                f"the server for {self.arm.key} loaded {found.model}, not {model.name}. "
                "Check the arm's args and executable."
            )
        if found.kv_dtype is None:
            raise MeasurementError(
                f"the server for {self.arm.key} shows its KV dtype neither in its metrics nor in "
                "its log, so nothing proves that it took effect. Remove any flag that hides them."
            )
        if formats := self._formats():
            is_listed = storage(found.kv_dtype) in map(storage, formats)
            found.kv_built_in = is_listed and not found.kv_plugin
        if not self._engine.pins_pool(self.arm):
            found.pool_share = self.start.share
        check_arm(self.arm, found)
        self._engine.check_facts(self.arm, found)
        on_cpu = facts.get("device") == "cpu" or "CPU" in (found.backend or "")
        name = (
            found.hardware
            or (not on_cpu and hardware.gpu_name(env.get("CUDA_VISIBLE_DEVICES")))
            or hardware.cpu_name()
        )
        return found.with_facts({"model": found.model and model.label, "hardware": name})

    def _formats(self) -> list[str]:
        """Return those that the imported source lists."""
        folder = next(iter(self._witness.imported()), None)
        return self._engine.listed_formats(Installation(folder=folder))

    def _check_source(self, *, ready: bool) -> None:
        self._witness.check_tree(self.arm.key, ready=ready)
        if self._source is not None:
            self._witness.check(self.arm.key, self._source, ready=ready)

    def _with_log(self, problem: str) -> str:
        cause = logs.cause_in(self.log_tail())
        return f"{problem}. Its log says:\n{cause}\nThe whole log is {self.log.path}"
