"""What a running vLLM shows of itself, in its metrics and in its log."""

import re
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvgate.servers.attestation import storage
from kvgate.servers.endpoint import Endpoint

_LABELS = {
    "cache_dtype": "kv_dtype",
    "cache_dtype_plugin": "kv_plugin",
    "kv_cache_size_tokens": "kv_capacity_tokens",
    "block_size": "block_size",
    "enable_prefix_caching": "prefix_caching",
}
_LINES = {
    "kv_capacity_tokens": re.compile(r"KV cache size: ([\d,]+) tokens"),
    "chunk": re.compile(r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)"),
}
# From 0.35 the workers log a table of what each kind of layer really runs.
_TABLE_TITLE = "Backends selected for "
_TABLE_ROW = re.compile(
    r"\battention\s*\|\s*(\d+)\s*\|\s*(\w+)(?: \[kv_cache=(\w+)[^|]*)?\s*\|(.*)"
)
# The table also calls these attention, though they do not attend over the KV cache.
_STATE_BACKEND = re.compile(r"GDN|MAMBA|LINEAR|CONV|KDA|INDEX|CACHE_ONLY|Compressor|TAIL|SUMMARY")
_ENCODER_MODULE = re.compile(r"vision|visual|audio|\bvit\b|\bvpm\b|encoder")
# "Using X backend for ..." is about MoE or matrix kernels.
_BACKEND_LINE = re.compile(
    r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z0-9_]+) (?:attention )?backend(?! for\b)"
)
# kvgate's hook prints this as a worker builds its layers.
_LAYER_LINE = re.compile(r"kvgate: an attention layer stores (\w+)")


def cache_labels(endpoint: Endpoint) -> list[dict[str, str]]:
    """Return the cache's configuration, once for each data-parallel rank."""
    lines = endpoint.get("/metrics")[1].splitlines()
    text = "\n".join(line for line in lines if line.startswith("vllm:cache_config_info{"))
    try:
        families = list(text_string_to_metric_families(text))
    except ValueError:
        return []
    return [sample.labels for family in families for sample in family.samples]


def read_facts(endpoint: Endpoint, log: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"version": endpoint.get_json("/version").get("version")}
    for name, line in _LINES.items():
        if found := line.search(log):
            facts[name] = found[1].replace(",", "")
    first_rank = next(iter(cache_labels(endpoint)), {})
    labels = {label: value for label, value in first_rank.items() if value != "None"}
    facts |= {name: labels[label] for label, name in _LABELS.items() if label in labels}
    if "mamba_block_size" in labels:
        facts["hybrid"] = True
    return facts | _worker_facts(log, labels.get("cache_dtype"))


def _worker_facts(log: str, asked: str | None) -> dict[str, str]:
    """Read what the workers chose. It outranks /metrics, which shows only what was asked."""
    rows = _attention_rows(log)
    backends = [backend for backend, _ in rows] or _BACKEND_LINE.findall(log)
    if not backends and "CPU KV cache size" in log:
        backends = ["CPU_ATTN"]  # before 0.35 the CPU platform logs only another backend
    facts = {"backend": "+".join(dict.fromkeys(backends))}
    stored = [dtype for _, dtype in rows] or _LAYER_LINE.findall(log)
    # Layers may be skipped on purpose, so any packed layer names the format.
    packed = [dtype for dtype in stored if storage(dtype) != "auto"]
    if packed:
        facts["kv_dtype"] = asked if asked and asked in packed else packed[0]
    elif rows or (stored and storage(asked or "auto") != "auto"):
        facts["kv_dtype"] = stored[0]
    return facts


def _attention_rows(log: str) -> list[tuple[str, str]]:
    """Return the backend and dtype of the layers that hold KV, the most common first."""
    main_model = "".join(log.split(_TABLE_TITLE, 2)[:2])  # a draft model's table comes second
    rows = sorted(_TABLE_ROW.findall(main_model), key=lambda row: -int(row[0]))
    return [
        (backend, dtype or "auto")
        for _, backend, dtype, modules in rows
        if not _STATE_BACKEND.search(backend) and not _is_encoder(modules)
    ]


def _is_encoder(modules: str) -> bool:
    """A row may join an encoder's layers with the decoder's, if they share a backend."""
    names = re.sub(r"\[.*?\]", "", modules).split(", ")
    return all(_ENCODER_MODULE.search(name) for name in names)
