import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kvgate.core import Attestation, MeasurementError, Model, hardware, suggest
from kvgate.profiles.schema import Arm
from kvgate.servers.chunks import ChunkRecords
from kvgate.servers.dialect import Dialect
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.installation import Installation, find_package
from kvgate.servers.logs import ServerLog
from kvgate.servers.needs import Needs
from kvgate.servers.start import Start

STORE = "KVGATE_STORE"
"""The variable for a launch's own temporary folder, in which a connector can keep its entries."""
USABLE = 0.92
"""Of a device. Each server also holds a CUDA context and its graphs, outside of its share."""
_RUNTIME_BYTES = 2 * 2**30
_SHORT_FLAG = re.compile(r"-[A-Za-z]")


class Amendment(NamedTuple):
    arm: Arm
    note: str


class Engine(ABC):
    """What kvgate must know of an engine to launch it and to attest it."""

    package: str | None = None
    """The Python package whose source is attested, if the engine is one."""
    open_formats = False
    """Whether any `--kv` value is passed through, as a fork may know it."""
    how_to_install: str
    ready_route = "/v1/models"
    """It answers 200 once requests can be measured."""
    chunk_flags: tuple[str, ...] = ()
    """In an arm's `args`, these would override its `chunk_size`."""
    no_prefix_cache_flag: str | None = None
    forces_decoding = False
    """Whether a server that has kvgate's hook can be made to decode a given text."""
    shows_pressure = False
    """Whether its metrics show how full its pool is."""
    skips_layers = False
    """Whether it takes --kv-cache-dtype-skip-layers."""
    formats: Collection[str]
    executable: Sequence[str]

    @abstractmethod
    def address(self, model: Model, port: int, served_name: str) -> list[str]:
        """Return the arguments that say what to serve and where."""

    @abstractmethod
    def flags(self, arm: Arm) -> list[str]:
        """Return the arguments that the arm's settings stand for, less its own `args`."""

    @abstractmethod
    def facts(self, endpoint: Endpoint, log: str) -> dict[str, Any]:
        """Return the fields of Attestation that the server or its log give evidence for."""

    def environment(self, needs: Needs) -> dict[str, str]:
        return {}

    def equip(self, arm: Arm, needs: Needs) -> Arm:
        """Return the arm with any flags that the selected gates need."""
        return arm

    def for_launch(self, arm: Arm) -> Arm:
        """Return the arm with what is new at each start, such as a connector's ports."""
        return arm

    def check_facts(self, arm: Arm, found: Attestation) -> None:
        """Raise if the server does not show what the arm's own `args` ask for."""
        return

    def amend(self, arm: Arm, log: str) -> Amendment | None:
        """After a failed start: return the arm less what it was refused, if it can do without."""
        return None

    def dialect(self, endpoint: Endpoint) -> Dialect:
        return Dialect()

    def survey(self, arm: Arm, command: list[str], env: dict[str, str]) -> Installation:
        """Look at what `command` would run."""
        found = find_package(self.package, command, env) if self.package else Installation()
        found.formats = self.listed_formats(found)
        return found

    def chunk_records(self, arm: Arm, log: ServerLog) -> ChunkRecords:
        return ChunkRecords()

    def check_installed(self, arm: Arm) -> None:
        """Raise if more than its program is missing."""
        return

    def needs_gpu(self, arm: Arm) -> bool:
        return False

    def memory_share(self, arm: Arm, model: Model) -> float | None:
        """Return the share of its device that a server takes, if that can be told ahead."""
        return None

    def can_be_sized(self, arm: Arm) -> bool:
        """Say whether it takes a `Start.share`, and holds nothing but one model and its pool."""
        return False

    def pins_pool(self, arm: Arm) -> bool:
        """Say whether its pool has a size of its own, whatever its share."""
        return False

    def asks_for_memory(self, error: str) -> bool:
        """Say whether an error in a server's log is a lack of the device's memory."""
        return False

    def starts_at_once(self, arm: Arm) -> bool:
        """Say whether it can start while another does. Many size their pool by free memory."""
        return False

    def may_sleep(self, arm: Arm) -> bool:
        return False

    def start_settings(
        self, arm: Arm, start: Start, turn: Path
    ) -> tuple[list[str], dict[str, str]]:
        """Return the flags and variables for `start`. The file `turn` appears to end its wait."""
        return [], {}

    def start_step(self, log: str) -> str:
        """Say in a few words how far a start has come, if its log shows that."""
        return ""

    def kept_to(self, arm: Arm, start: Start, log: str) -> bool:
        """Say whether the log shows that it started as it was told to."""
        return True

    def sleep(self, arm: Arm, endpoint: Endpoint, log: str) -> str | None:
        """Free the device, or say why not."""
        return f"{arm.engine} has no sleep mode"

    def wake(self, arm: Arm, endpoint: Endpoint) -> str | None:
        """Take the device back, or say why not."""
        return None

    def listed_formats(self, installed: Installation) -> list[str]:
        """Read the formats from the engine's source, if a fork could have changed them."""
        return []

    def how_to_add(self, arm: Arm) -> str:
        """Return the fix for a format that the installed engine lacks."""
        return f"This {arm.engine} has no KV format {arm.kv!r}. {suggest(arm.kv, self.formats)}"

    def explain_death(self, arm: Arm, log: str, formats: list[str]) -> str | None:
        """Return the fix for a start-up failure that this engine is known for."""
        return None


def brief_spins() -> dict[str, str]:
    """On a shared core, an OpenMP thread that spins for long starves the one that it waits for."""
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "4000")}


def flag_name(word: str) -> str:
    """Return `--max-len` for `--max_len=8` too."""
    return word.partition("=")[0].replace("_", "-")


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """Return the last value of `--flag value` or `--flag=value`."""
    values = [
        word.partition("=")[2] or following
        for word, following in zip(args, [*args[1:], ""], strict=False)
        if flag_name(word) == flag
    ]
    return values[-1] if values else None


def without_flags(args: Sequence[str], flags: Collection[str]) -> list[str]:
    """Remove these flags, each with all of its values."""
    kept = []
    is_dropped = False
    for word in args:
        if word.startswith("--") or _SHORT_FLAG.match(word):
            is_dropped = flag_name(word) in flags
        if not is_dropped:
            kept.append(word)
    return kept


def host_share(model: Model, pool_bytes: float) -> float | None:
    """For a server on the CPU, whose weights may be widened to float32. Half the memory is ours."""
    needed = _RUNTIME_BYTES + 2 * model.weight_bytes + pool_bytes
    return needed / (hardware.memory() / 2) if model.weight_bytes else None


def options(values: Mapping[str, object]) -> list[str]:
    """Return `--flag value` for each value that is set."""
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def expand(text: str, field: str) -> str:
    """Expand `~`, `$NAME` and `${NAME}`. `$$` is a dollar sign."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return "$"
        if name == STORE:  # only a launch knows it
            return f"${STORE}"
        if name not in os.environ:
            raise MeasurementError(f"{field} uses ${name}, which is not set. Export it.")
        return os.environ[name]

    expanded = re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\}|\$)", value, text)
    return str(Path(expanded).expanduser()) if expanded.startswith("~/") else expanded


def expand_if_set(text: str) -> str:
    with suppress(MeasurementError):  # a launch reports a variable that is not set
        return expand(text, "")
    return text
