"""The adapter for vLLM and its forks."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvgate.errors import suggest
from kvgate.servers.attestation import storage
from kvgate.servers.chunks import ChunkRecords, IterationLog
from kvgate.servers.engine import Engine, options

if TYPE_CHECKING:
    from kvgate.model import Model
    from kvgate.profiles.schema import Arm
    from kvgate.servers.endpoint import Endpoint

_COMMON_FORMATS = """auto bfloat16 float16 fp8 fp8_e4m3 fp8_e5m2 nvfp4 nvfp4_4over6
fp8_per_token_head int4_per_token_head int8_per_token_head turboquant_k8v4 turboquant_4bit_nc
turboquant_k3v4_nc turboquant_3bit_nc"""
_LABELS = {
    "cache_dtype": "kv_dtype",
    "kv_cache_size_tokens": "kv_capacity_tokens",
    "block_size": "block_size",
    "enable_prefix_caching": "prefix_caching",
}
# From 0.35 the workers log a table of what each kind of layer really runs.
_BACKEND_ROW = re.compile(r"\battention\s*\|\s*(\d+)\s*\|\s*(\w+)(?: \[kv_cache=(\w+)[^|]*)?\s*\|")
_BACKEND_LINE = re.compile(
    r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z0-9_]+) (attention )?backend"
)
_CAPACITY_LINE = re.compile(r"KV cache size: ([\d,]+) tokens")
_REFUSAL = re.compile(r"kv-cache-dtype: invalid choice|Invalid kv_cache_dtype")


class Vllm(Engine):
    package = "vllm"
    open_formats = True
    how_to_install = (
        "Install vLLM (`pip install vllm`), or set `executable` in the profile's [server] table "
        "to the `vllm` command of another environment. Without a GPU, use --kv-profile=cpu."
    )
    chunk_flags = ("--max-num-batched-tokens",)
    no_prefix_cache_flag = "--no-enable-prefix-caching"

    @property
    def formats(self) -> Collection[str]:
        return _COMMON_FORMATS.split()

    @property
    def executable(self) -> list[str]:
        return ["vllm"]

    def address(self, model: Model, port: int, served_name: str) -> list[str]:
        where: dict[str, object] = {
            "--revision": model.revision,
            "--host": "127.0.0.1",
            "--port": port,
            "--served-model-name": served_name,
        }
        return ["serve", model.name, *options(where)]

    def flags(self, arm: Arm) -> list[str]:
        values: dict[str, object] = {
            "--kv-cache-dtype": arm.kv,
            "--dtype": arm.dtype,
            "--max-model-len": arm.max_context,
            "--attention-backend": arm.backend,
            "--max-num-batched-tokens": arm.chunk_size,
        }
        records = ["--enable-logging-iteration-details"] if arm.chunk_size else []
        return [*options(values), "--enable-prompt-tokens-details", *records]

    def chunk_records(self, arm: Arm, log: Path) -> ChunkRecords:
        return IterationLog(log) if arm.chunk_size else ChunkRecords()

    def environment(self) -> dict[str, str]:
        # Attestation reads INFO lines.
        return {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "INFO", "NO_COLOR": "1"}

    def facts(self, endpoint: Endpoint, log: str) -> dict[str, Any]:
        facts: dict[str, Any] = {"version": endpoint.get_json("/version").get("version")}
        if capacity := _CAPACITY_LINE.search(log):
            facts["kv_capacity_tokens"] = capacity[1].replace(",", "")
        labels = _cache_labels(endpoint)
        facts |= {
            name: labels[key] for key, name in _LABELS.items() if labels.get(key, "None") != "None"
        }
        return facts | _worker_facts(log)

    def needs_gpu(self, arm: Arm) -> bool:
        return not any(name.startswith("VLLM_CPU_") for name in arm.env)

    def seems_to_lack(self, kv: str, program: Path) -> bool:
        wheel = next(program.parent.parent.glob("lib/python*/*-packages/vllm"), None)
        formats = _formats_of("", wheel)
        return bool(formats) and kv not in formats

    def explain_death(self, arm: Arm, log: str, source: Path | None) -> str | None:
        if not _REFUSAL.search(log):
            return None
        formats = _formats_of(log, source)
        hint = suggest(arm.kv, formats)
        listing = f"This vLLM has: {', '.join(formats)}." if formats else ""
        return (
            f"This vLLM has no KV format {arm.kv!r}: it needs a fork that adds it. "
            f"Point the arm at one in your profile:\n"
            f"  [arms.{arm.name}]\n"
            '  executable = "$VLLM_FORK/.venv/bin/vllm"\n'
            '  source = "$VLLM_FORK"\n'
            f"{listing} {hint if hint.startswith('Did') else ''}"
        ).rstrip()


def _cache_labels(endpoint: Endpoint) -> dict[str, str]:
    from prometheus_client.parser import text_string_to_metric_families

    lines = endpoint.get("/metrics")[1].splitlines()
    line = next((line for line in lines if line.startswith("vllm:cache_config_info{")), "")
    try:
        return next(iter(text_string_to_metric_families(line))).samples[0].labels
    except (StopIteration, ValueError):
        return {}


def _worker_facts(log: str) -> dict[str, str]:
    """Read what the workers chose. It outranks /metrics, which shows only what was asked."""
    rows = sorted(_BACKEND_ROW.findall(log), key=lambda row: -int(row[0]))
    if rows:
        # Layers may be skipped on purpose, so any packed layer names the format.
        packed = [dtype for _, _, dtype in rows if dtype and storage(dtype) != "auto"]
        backends = "+".join(dict.fromkeys(backend for _, backend, _ in rows))
        return {"backend": backends, "kv_dtype": packed[0] if packed else rows[0][2] or "auto"}
    if found := _BACKEND_LINE.findall(log):
        return {"backend": "+".join(dict.fromkeys(backend for backend, _ in found))}
    # Before 0.35 the CPU platform logs its backend only if it is another than this one.
    return {"backend": "CPU_ATTN"} if "CPU KV cache size" in log else {}


def _formats_of(log: str, source: Path | None) -> list[str]:
    if choices := re.search(r"kv-cache-dtype: invalid choice.*\(choose from ([^)]*)\)", log):
        return re.findall(r"\w+", choices[1])
    config = source / "config" / "cache.py" if source else None
    text = config.read_text(errors="replace") if config and config.is_file() else ""
    literal = re.search(r"CacheDType\b[^=\n]*=\s*Literal\[([^]]*)\]", text)
    return re.findall(r"[\"'](\w+)[\"']", literal[1]) if literal else []
