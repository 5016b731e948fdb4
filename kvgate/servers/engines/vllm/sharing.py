"""How two vLLM servers share a device: side by side, or with one of them asleep."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from kvgate.core import Model, hardware, one_line
from kvgate.profiles.schema import Arm
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines.base import USABLE, Engine, flag_name, flag_value, host_share
from kvgate.servers.engines.vllm.connectors import connector_of
from kvgate.servers.engines.vllm.ranks import Ranks
from kvgate.servers.engines.vllm.speculation import speculates
from kvgate.servers.start import Start

SHARE_FLAG = "--gpu-memory-utilization"
_GIB = 2**30
_CPU_POOL = "VLLM_CPU_KVCACHE_SPACE"
_WEIGHTS = re.compile(r"Model loading took ([\d.]+) GiB")
# Pinned memory is handed out in powers of two, and both arms keep theirs.
_HOST_COPIES = 2
_NO_MEMORY = re.compile(r"Error\b.*(out of memory|(gpu|GPU).memory.utilization)")
_HOOK_LINE = "kvgate: this start shares the GPU"


class Sharing(Engine):
    """The part of vLLM's adapter that is about memory."""

    def needs_gpu(self, arm: Arm) -> bool:
        return not any(name.startswith("VLLM_CPU_") for name in arm.env)

    def on_gpu(self, arm: Arm) -> bool:
        return self.needs_gpu(arm) and hardware.has_gpu()

    def memory_share(self, arm: Arm, model: Model) -> float | None:
        servers = 2 if arm.prefill else 1
        if self.needs_gpu(arm):
            share = None if self.pins_pool(arm) else gpu_share(arm)
            return share and min(servers * share, max(share, USABLE))
        with suppress(KeyError, ValueError):
            share = host_share(model, float(arm.env[_CPU_POOL]) * _GIB)
            return share and servers * share
        return None

    def can_be_sized(self, arm: Arm) -> bool:
        holds_more = (
            connector_of(arm) or speculates(arm) or "--enable-lora" in map(flag_name, arm.args)
        )
        return self.on_gpu(arm) and not (arm.url or arm.prefill or arm.stand_in or holds_more)

    def pins_pool(self, arm: Arm) -> bool:
        return bool(flag_value(arm.args, "--kv-cache-memory-bytes"))

    def asks_for_memory(self, error: str) -> bool:
        return bool(_NO_MEMORY.search(error))

    def starts_at_once(self, arm: Arm) -> bool:
        return arm.prefill is None if self.on_gpu(arm) else _CPU_POOL in arm.env

    def may_sleep(self, arm: Arm) -> bool:
        """A connector may have registered the memory that sleep gives up."""
        return self.on_gpu(arm) and connector_of(arm) is None

    def start_settings(
        self, arm: Arm, start: Start, turn: Path
    ) -> tuple[list[str], dict[str, str]]:
        env = {"VLLM_SERVER_DEV_MODE": "1"} if start.sleeps else {}
        if self.on_gpu(arm) and (start.waits or start.beside):
            env["KVGATE_TURN"] = str(turn) if start.waits else "now"
        flags = ["--enable-sleep-mode"] if start.sleeps else []
        # Even with a pinned pool, vLLM starts only if its whole share is free.
        if start.share and start.share < (gpu_share(arm) or USABLE):
            flags += [SHARE_FLAG, f"{start.share:g}"]
        return flags, env

    def kept_to(self, arm: Arm, start: Start, log: str) -> bool:
        return _HOOK_LINE in log or not (self.on_gpu(arm) and (start.waits or start.beside))

    def sleep(self, arm: Arm, endpoint: Endpoint, log: str) -> str | None:
        per_worker = max(map(float, _WEIGHTS.findall(log)), default=0) * _GIB
        weights = per_worker * Ranks.in_log(log).workers
        free = min(psutil.virtual_memory().available, hardware.memory() / 2)
        if _HOST_COPIES * weights > free:
            return f"the host has too little memory for {weights / _GIB:.0f} GiB of weights"
        return _switch(arm, endpoint, "/sleep?level=1", asleep=True)

    def wake(self, arm: Arm, endpoint: Endpoint) -> str | None:
        return _switch(arm, endpoint, "/wake_up", asleep=False)


def gpu_share(arm: Arm) -> float | None:
    with suppress(ValueError):
        return float(flag_value(arm.args, SHARE_FLAG) or "")
    return None


def _switch(arm: Arm, endpoint: Endpoint, route: str, *, asleep: bool) -> str | None:
    status, text = endpoint.post(route, timeout=arm.request_timeout)
    if status == 200 and endpoint.get_json("/is_sleeping").get("is_sleeping") is asleep:
        return None
    return f"{route} had no effect (HTTP {status}: {one_line(text, 100)})"
