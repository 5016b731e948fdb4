import re
from typing import Any

from kvgate.core import Attestation, MeasurementError, Model
from kvgate.core.errors import closest
from kvgate.profiles.schema import Arm
from kvgate.servers.chunks import ChunkRecords, IterationLog
from kvgate.servers.dialect import Body, Dialect
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines.base import Amendment, brief_spins, flag_name, flag_value, options
from kvgate.servers.engines.vllm import connectors, evidence, small_server, start_steps
from kvgate.servers.engines.vllm.ranks import Ranks
from kvgate.servers.engines.vllm.sharing import Sharing
from kvgate.servers.engines.vllm.speculation import speculates
from kvgate.servers.installation import Installation
from kvgate.servers.logs import ServerLog
from kvgate.servers.needs import Needs

_COMMON_FORMATS = """auto bfloat16 float16 fp8 fp8_e4m3 fp8_e5m2 nvfp4 nvfp4_4over6
fp8_per_token_head int4_per_token_head int8_per_token_head turboquant_k8v4 turboquant_4bit_nc
turboquant_k3v4_nc turboquant_3bit_nc nvfp4_swa_fp8 nvfp4_4over6_swa_fp8"""
_FORMAT_LIST = re.compile(r"CacheDType\b[^=\n]*=\s*Literal\[([^]]*)\]")
_REFUSAL = re.compile(r"kv-cache-dtype: invalid choice|Invalid kv_cache_dtype")
_USUAL_MAX_LOGPROBS = 20
# These serve drift alone, which has another way. Each comes with how a vLLM refuses it.
_OPTIONAL_FLAGS = {
    "--enable-scale-out": r"unrecognized arguments:.*--enable-scale-out",
    "--enable-trace-replay": r"unrecognized arguments:.*--enable-trace-replay"
    r"|trace replay requires Model Runner V2",
}
PLUGIN_FORMATS = ("int2_kivi", "int4_kivi", "int8_kivi")


class DataParallel(Dialect):
    """Each rank has its own prefix cache, so what is timed or must hit goes to one of them."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._pin = {"X-data-parallel-rank": str(rank)}

    def headers(self, body: Body) -> dict[str, str]:
        must_hit = "cache_salt" in body or "return_tokens_as_token_ids" in body
        return self._pin if body.get("stream") or must_hit else {}


class Vllm(Sharing):
    """The adapter for vLLM and its forks."""

    package = "vllm"
    open_formats = True
    how_to_install = (
        "Install vLLM (`pip install vllm`), or set `executable` in the profile's [server] table "
        "to the `vllm` command of another environment. Without a GPU, use --kv-profile=cpu."
    )
    chunk_flags = ("--max-num-batched-tokens",)
    no_prefix_cache_flag = "--no-enable-prefix-caching"
    forces_decoding = True
    shows_pressure = True
    skips_layers = True
    formats = _COMMON_FORMATS.split()
    executable = ["vllm"]

    def address(self, model: Model, port: int, served_name: str) -> list[str]:
        where = {
            "--revision": model.revision,
            "--host": "127.0.0.1",
            "--port": port,
            "--served-model-name": served_name,
        }
        return ["serve", model.name, *options(where)]

    def flags(self, arm: Arm) -> list[str]:
        values = {
            "--kv-cache-dtype": arm.kv,
            "--dtype": arm.dtype,
            "--max-model-len": arm.max_context,
            "--attention-backend": arm.backend,
            "--max-num-batched-tokens": arm.chunk_size,
        }
        records = ["--enable-logging-iteration-details"] if arm.chunk_size else []
        return [*options(values), "--enable-prompt-tokens-details", *records]

    def chunk_records(self, arm: Arm, log: ServerLog) -> ChunkRecords:
        # A pipeline's steps are timed on one stage, which is blind to a slowdown of another.
        if not arm.chunk_size or Ranks.in_log(log.read()).pipeline > 1:
            return ChunkRecords()
        return IterationLog(log)

    def environment(self, needs: Needs) -> dict[str, str]:
        hooks = ["report_layers", "share_gpu"]
        if needs.forced_decoding:
            hooks += ["force_in_v1_runner", "force_in_v2_runner"]
        if needs.chunk_times:
            hooks.append("time_steps")
        if needs.tap:
            hooks += ["tap_kivi", "tap_scheduler"]
        routes = {"VLLM_SERVER_DEV_MODE": "1"} if needs.resets else {}
        spins = {} if needs.steady_times else brief_spins()  # they make a CPU build's times vary
        return {
            **routes,
            **spins,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "INFO",  # attestation reads INFO lines
            "NO_COLOR": "1",
            "KVGATE_HOOKS": " ".join(hooks),
        }

    def equip(self, arm: Arm, needs: Needs) -> Arm:
        is_set = "--max-logprobs" in map(flag_name, arm.args)
        if is_set or needs.top_logprobs <= _USUAL_MAX_LOGPROBS:
            return arm
        args = [*arm.args, "--max-logprobs", str(needs.top_logprobs)]
        return arm.model_copy(update={"args": args})

    def amend(self, arm: Arm, log: str) -> Amendment | None:
        refused = [
            word
            for word in arm.args
            if flag_name(word) in _OPTIONAL_FLAGS
            if re.search(_OPTIONAL_FLAGS[flag_name(word)], log)
        ]
        if refused:
            args = [word for word in arm.args if word not in refused]
            note = f"started without {' and '.join(refused)}, which this vLLM refuses"
            return Amendment(arm.model_copy(update={"args": args}), note)
        # Only a chunk size that a gate chose is raised. The user's own is part of the test.
        floor = small_server.CHUNK_FLOOR.search(log)
        if floor and arm.variant and arm.chunk_size and int(floor[1]) > arm.chunk_size:
            note = f"started with chunks of {floor[1]}, the least that this vLLM allows the model"
            return Amendment(arm.model_copy(update={"chunk_size": int(floor[1])}), note)
        return small_server.amend(arm, log)

    def start_step(self, log: str) -> str:
        return start_steps.last_step(log)

    def facts(self, endpoint: Endpoint, log: str) -> dict[str, Any]:
        return evidence.read_facts(endpoint, log)

    def dialect(self, endpoint: Endpoint) -> Dialect:
        names = [labels.get("engine", "") for labels in evidence.cache_labels(endpoint)]
        ranks = {int(name) for name in names if name.isdecimal()}
        return DataParallel(min(ranks)) if len(ranks) > 1 else Dialect()

    def for_launch(self, arm: Arm) -> Arm:
        return connectors.for_launch(arm)

    def check_facts(self, arm: Arm, found: Attestation) -> None:
        """A connector's class may have another name than the one that it is registered by."""
        if (asked := connectors.connector_of(arm)) and found.connector is None:
            raise MeasurementError(
                f"the connector did not take effect: {arm.key} asks for {asked}, but its server's "
                "log shows none. Check the arm's args."
            )
        if speculates(arm) and found.speculation is None:
            raise MeasurementError(
                f"speculation did not take effect: {arm.key} asks for it, but its server's log "
                "shows none. Check the arm's args."
            )

    def survey(self, arm: Arm, command: list[str], env: dict[str, str]) -> Installation:
        found = super().survey(arm, command, env)
        found.forced_decoding = "forced decoding by a logits processor"
        asks_for_replay = "--enable-trace-replay" in map(flag_name, arm.args)
        if asks_for_replay and "enable_trace_replay" in found.read("config/model.py"):
            found.forced_decoding += ", or by trace replay if its model runner has that"
        stages = flag_value(arm.args, "--pipeline-parallel-size") or flag_value(arm.args, "-pp")
        if arm.chunk_size and stages in (None, "1"):
            found.chunk_records = "its iteration log"
            if self.needs_gpu(arm) and "gpu_iteration_timing" not in found.read("config/vllm.py"):
                found.chunk_records = "kvgate's step timer"
        return found

    def listed_formats(self, installed: Installation) -> list[str]:
        listed = _FORMAT_LIST.search(installed.read("config/cache.py"))
        return re.findall(r"[\"'](\w+)[\"']", listed[1]) if listed else []

    def explain_death(self, arm: Arm, log: str, formats: list[str]) -> str | None:
        if not _REFUSAL.search(log):
            return connectors.explain_death(arm, log)
        choices = re.search(r"kv-cache-dtype: invalid choice.*\(choose from ([^)]*)\)", log)
        if choices:
            formats = re.findall(r"\w+", choices[1])
        listing = f"This vLLM has: {', '.join(formats)}." if formats else ""
        if close := closest(arm.kv, formats):
            listing += f" Did you mean {close!r}?"
        return f"{self.how_to_add(arm)}\n{listing}".rstrip()

    def how_to_add(self, arm: Arm) -> str:
        lines = [
            f"This vLLM has no KV format {arm.kv!r}: it needs a fork that adds it, or a plugin."
        ]
        if arm.kv in PLUGIN_FORMATS and arm.source is None:
            lines += [
                "For kvgate's own plugin, run this in a clone of kvgate, with vLLM's pip:",
                "  pip install ./fixtures/vllm-kivi",
            ]
        lines += [
            "For a fork, point the arm at it in your profile:",
            f"  [arms.{arm.name}]",
            '  executable = "$VLLM_FORK/.venv/bin/vllm"',
            '  source = "$VLLM_FORK"',
        ]
        return "\n".join(lines)
