"""What kvgate adds inside a vLLM that it launches. `sitecustomize` calls each with a module.

Forced decoding is not asked for with --logits-processors: up to 0.30 that flag moves a server
from the V2 model runner to V1, and every other gate would then measure what nobody serves.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

_KV_LAYERS = {"Attention", "MLAAttention"}


def report_layers(module: Any) -> None:
    """Print each KV dtype that a layer ends up with. A checkpoint can overrule the flag."""
    from torch.nn.modules.module import register_module_module_registration_hook

    printed = set()

    def look(parent: Any, name: str, layer: Any) -> None:
        if _KV_LAYERS.isdisjoint(kind.__name__ for kind in type(layer).__mro__):
            return
        dtype = getattr(layer, "kv_cache_dtype", None)
        if isinstance(dtype, str) and dtype not in printed:
            printed.add(dtype)
            print(f"kvgate: an attention layer stores {dtype}", flush=True)

    register_module_module_registration_hook(look)


def _forced_text(params: Any) -> tuple[int, list[int]] | None:
    """Return a request's prompt length and the tokens that it must decode, if it names any."""
    asked = (params.extra_args or {}).get("kvgate_forced")
    if not asked:
        return None
    # One string, since vllm_xargs takes no list up to 0.25.
    prompt_length, *text = map(int, asked.split(","))
    return prompt_length, text


def force_in_v1_runner(module: Any) -> None:
    """Add a logits processor. The logprobs in a reply are taken before it runs."""

    class ForcedText(module.AdapterLogitsProcessor):  # type: ignore[misc]
        def is_argmax_invariant(self) -> bool:
            return False

        def new_req_logits_processor(self, params: Any) -> Any:
            forced = _forced_text(params)
            return forced and functools.partial(_keep_only_next, forced[1])

    module.BUILTIN_LOGITS_PROCESSORS.append(ForcedText)


def _keep_only_next(text: list[int], decoded: list[int], logits: Any) -> Any:
    if len(decoded) < len(text):
        logits.fill_(float("-inf"))
        logits[text[len(decoded)]] = 0
    return logits


def force_in_v2_runner(module: Any) -> None:
    """Replace the sampled token, as trace replay does. Up to 0.30 V2 takes no processor."""
    sampler = getattr(module, "CPUSampler", None) or module.Sampler
    add_request = sampler.add_request
    sample = sampler.sample
    signature = inspect.signature(sample)
    forced_by_slot: dict[int, tuple[int, list[int]]] = {}

    def add_and_remember(self: Any, slot: int, *args: Any, **kwargs: Any) -> Any:
        forced_by_slot.pop(slot, None)
        if forced := _forced_text(kwargs.get("sampling_params") or args[-1]):
            forced_by_slot[slot] = forced
        return add_request(self, slot, *args, **kwargs)

    def sample_and_force(*args: Any, **kwargs: Any) -> Any:
        outcome = sample(*args, **kwargs)
        if not forced_by_slot:
            return outcome
        given = signature.bind(*args, **kwargs).arguments
        for row, slot in enumerate(given["idx_mapping_np"]):
            if slot in forced_by_slot:
                prompt_length, text = forced_by_slot[slot]
                step = int(given["pos"][row]) + 1 - prompt_length
                if 0 <= step < len(text):
                    outcome[0][row] = text[step]
        return outcome

    sampler.add_request = add_and_remember
    sampler.sample = sample_and_force


def time_steps(module: Any) -> None:
    """Time prefill steps by CUDA events, as 0.35 does itself. Earlier logs time only a wait."""
    execute = module.Worker.execute_model
    timer = _StepTimer()

    @functools.wraps(execute)
    def execute_and_time(worker: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        if not timer.wants(worker, step):
            return execute(worker, step, *args, **kwargs)
        start = _cuda_event()
        outcome = execute(worker, step, *args, **kwargs)
        timer.pending.append((step.total_num_scheduled_tokens, start, _cuda_event()))
        return outcome

    module.Worker.execute_model = execute_and_time


class _StepTimer:
    def __init__(self) -> None:
        self.pending: list[tuple[int, Any, Any]] = []
        self._prefilling: set[str] = set()
        self._announced = False

    def wants(self, worker: Any, step: Any) -> bool:
        """Print the steps that have ended, and say whether this one is a lone request's chunk."""
        if worker.rank != 0 or worker.device.type != "cuda":
            return False
        if not self._announced:
            self._announced = True
            print("kvgate: steps are timed on the GPU", flush=True)
        # Never wait for an event: that would stall the steps that are being timed.
        while self.pending and self.pending[0][2].query():
            tokens, start, end = self.pending.pop(0)
            print(
                f"kvgate: a step of {tokens} tokens took {start.elapsed_time(end)} ms", flush=True
            )
        requests = set(step.num_scheduled_tokens)
        if len(requests) != 1 or hasattr(worker.vllm_config, "gpu_iteration_timing"):
            return False
        follows_chunk = requests == self._prefilling  # a last chunk can be of one token
        is_chunk = step.total_num_scheduled_tokens > 1
        self._prefilling = requests if is_chunk else set()
        return bool(is_chunk or follows_chunk)


def _cuda_event() -> Any:
    import torch

    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event
