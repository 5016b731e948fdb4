import re
from typing import Any

from kvgate.core import Model, suggest
from kvgate.profiles.schema import Arm
from kvgate.servers.endpoint import Endpoint
from kvgate.servers.engines.base import Engine, options
from kvgate.servers.needs import Needs

# The formats that a pool of each torch dtype can hold. The first stands for it where none is named.
_POOLS = {
    "bfloat16": ["auto", "bf16", "bfloat16"],
    "float16": ["auto"],
    "float32": ["auto"],
    "float8_e4m3fn": ["fp8_e4m3", "mxfp8"],
    "float8_e4m3fnuz": ["fp8_e4m3"],  # ROCm stores fp8_e5m2 so too
    "float8_e5m2": ["fp8_e5m2"],
    "float4_e2m1fn_x2": ["nvfp4", "fp4_mx_block16", "fp4_e4m3_block16"],
    "int8": ["int8"],
}
_POOL_LINE = re.compile(r"KV Cache (?:is allocated|VA upper bound)\. dtype: torch\.(\w+)")


class Sglang(Engine):
    """The adapter for SGLang, written from its 1.0.1 source. It has not been run on SGLang."""

    package = "sglang"
    open_formats = True
    how_to_install = "Install SGLang, or set `executable` to the `sglang` of another environment."
    ready_route = "/health"  # it lists its model while its own warm-up is still running
    chunk_flags = ("--chunked-prefill-size",)
    no_prefix_cache_flag = "--disable-radix-cache"
    formats = list(dict.fromkeys(name for names in _POOLS.values() for name in names))
    executable = ["sglang"]

    def address(self, model: Model, port: int, served_name: str) -> list[str]:
        where = {
            "--model-path": model.name,
            "--revision": model.revision,
            "--host": "127.0.0.1",
            "--port": port,
            "--served-model-name": served_name,
        }
        return ["serve", *options(where)]

    def flags(self, arm: Arm) -> list[str]:
        values = {
            "--kv-cache-dtype": arm.kv,
            "--dtype": arm.dtype,
            "--context-length": arm.max_context,
            "--attention-backend": arm.backend,
            "--chunked-prefill-size": arm.chunk_size,
        }
        return [*options(values), "--enable-cache-report"]

    def environment(self, needs: Needs) -> dict[str, str]:
        # /health would otherwise generate a token, and could take seconds to answer.
        return {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}

    def needs_gpu(self, arm: Arm) -> bool:
        return not any(word.removeprefix("--device=") == "cpu" for word in arm.args)

    def facts(self, endpoint: Endpoint, log: str) -> dict[str, Any]:
        info = endpoint.get_json("/server_info")
        if "max_total_num_tokens" not in info:  # vLLM can have a route of that name
            return {}
        radix_off = info.get("disable_radix_cache")
        return {
            "version": info.get("version"),
            "model": info.get("model_path"),  # /v1/models gives the served name as `root`
            "kv_dtype": _stored(info.get("kv_cache_dtype"), log),
            "backend": str(info.get("attention_backend") or "").upper(),
            "kv_capacity_tokens": info["max_total_num_tokens"],
            "block_size": info.get("page_size"),
            "chunk": info.get("chunked_prefill_size"),
            "prefix_caching": None if radix_off is None else not radix_off,
            "device": info.get("device"),
        }

    def explain_death(self, arm: Arm, log: str, formats: list[str]) -> str | None:
        if not re.search(r"kv-cache-dtype: invalid choice|Unsupported kv_cache_dtype", log):
            return None
        return f"This SGLang has no KV format {arm.kv!r}. {suggest(arm.kv, self.formats)}"


def _stored(asked: object, log: str) -> object:
    """The pool's dtype outranks the flag: a checkpoint can turn `auto` into fp8."""
    pool = _POOL_LINE.search(log)  # the first, since a draft model's comes after it
    if log and pool is None and asked == "auto":
        return None
    held = _POOLS.get(pool[1]) if pool else None
    is_built_in = any(asked in names for names in _POOLS.values())
    if held is None or asked in held or not (is_built_in or held[0] == "auto"):
        return asked
    return held[0]
