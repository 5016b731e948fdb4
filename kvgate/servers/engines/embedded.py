import sys
from importlib.util import find_spec
from typing import Any

from kvgate.core import MeasurementError, Model, hardware
from kvgate.core.files import MIB
from kvgate.core.version import __version__
from kvgate.embedded.formats import FORMATS
from kvgate.embedded.settings import DEFAULT_POOL_MIB
from kvgate.profiles.schema import Arm
from kvgate.servers.chunks import ChunkRecords, InReply
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines.base import Engine, brief_spins, flag_value, host_share, options
from kvgate.servers.installation import Installation
from kvgate.servers.logs import ServerLog
from kvgate.servers.needs import Needs


class Embedded(Engine):
    """The adapter for kvgate's own engine."""

    package = "kvgate"
    how_to_install = (
        "Install kvgate with its `embedded` extra: `pip install '.[embedded]'` in a clone."
    )
    chunk_flags = ("--chunk",)
    skips_layers = True
    formats = FORMATS.keys()
    executable = [sys.executable, "-m", "kvgate"]

    def address(self, model: Model, port: int, served_name: str) -> list[str]:
        where = {"--revision": model.revision, "--port": port, "--served-name": served_name}
        return ["serve", "--model", model.name, *options(where)]

    def flags(self, arm: Arm) -> list[str]:
        sizes = {"--max-context": arm.max_context, "--chunk": arm.chunk_size}
        return options({"--kv": arm.kv, "--dtype": arm.dtype, **sizes})

    def check_installed(self, arm: Arm) -> None:
        if arm.executable is None and not find_spec("torch"):
            raise MeasurementError(f"{arm.key} needs torch. {self.how_to_install}")

    def needs_gpu(self, arm: Arm) -> bool:
        return any(word.endswith("cuda") for word in arm.args)

    def memory_share(self, arm: Arm, model: Model) -> float | None:
        on_cpu = flag_value(arm.args, "--device") == "cpu" or not hardware.has_gpu()
        mib = flag_value(arm.args, "--pool-mib") or str(DEFAULT_POOL_MIB["cpu"])
        return host_share(model, int(mib) * MIB) if on_cpu and mib.isdecimal() else None

    def starts_at_once(self, arm: Arm) -> bool:
        return True

    def survey(self, arm: Arm, command: list[str], env: dict[str, str]) -> Installation:
        return Installation(
            version=None if arm.executable else __version__,
            formats=list(dict.fromkeys([*FORMATS, arm.kv])),  # the arm may name a class of its own
            forced_decoding="forced decoding",
            chunk_records="the engine's timers",
        )

    def chunk_records(self, arm: Arm, log: ServerLog) -> ChunkRecords:
        return InReply()

    def environment(self, needs: Needs) -> dict[str, str]:
        return {
            # glibc would hand each large temporary back to the kernel, and fault it in again.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
            # oneDNN keeps a kernel for each prompt length, and few come twice.
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
            "LRU_CACHE_CAPACITY": "64",
            **brief_spins(),
        } | ({"KVGATE_HOOKS": "tap_embedded"} if needs.tap else {})

    def facts(self, endpoint: Endpoint, log: str) -> dict[str, Any]:
        info = endpoint.get_json("/kvgate/info")
        device = info.get("device")
        return info | {"hardware": None if device == "cpu" else device}
