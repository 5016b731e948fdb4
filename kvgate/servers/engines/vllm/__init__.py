"""All that kvgate knows of vLLM 0.19 to 0.35. Features are probed; no version is compared."""

from kvgate.servers.engines.vllm.adapter import Vllm

__all__ = ["Vllm"]
