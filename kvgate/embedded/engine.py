"""Run one request: reuse a prefix, prefill in chunks, then decode greedily."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import Cache

from kvgate.core import MeasurementError
from kvgate.core.version import __version__
from kvgate.embedded.cache import BLOCK_SIZE, StoredCache
from kvgate.embedded.detokenizer import Detokenizer
from kvgate.embedded.footprint import bytes_per_token, held_bytes
from kvgate.embedded.formats import CacheFactory, is_import_path
from kvgate.embedded.formats.custom import try_out
from kvgate.embedded.formats.skipping import skipping
from kvgate.embedded.generation import Chunk, Ending, Job, Step
from kvgate.embedded.model import Model
from kvgate.embedded.prefix_cache import PrefixCache
from kvgate.embedded.settings import DEFAULT_POOL_MIB, Settings

_LOGPROB_FLOOR = -9999.0  # as in vLLM: JSON has no infinity


class Engine:
    def __init__(self, model: Model, new_cache: CacheFactory, settings: Settings) -> None:
        self.model = model
        is_custom = is_import_path(settings.kv)
        self.new_cache = skipping(new_cache, settings.skip_layers, is_custom=is_custom)
        self.settings = settings
        self.served_name = settings.served_name or settings.model
        self.pool_bytes = (settings.pool_mib or DEFAULT_POOL_MIB[model.device.type]) * 2**20
        cache = self.new_cache(model.config)
        with torch.inference_mode():
            if is_custom:
                try_out(settings.kv, self.new_cache, model)
            self.bytes_per_token = bytes_per_token(cache, model.sample_states())
        own_name = getattr(cache, "format_name", type(cache).__name__)
        self.format_name: str = settings.kv if is_custom else own_name
        reuse = settings.prefix_cache and isinstance(cache, StoredCache) and not is_custom
        self.prefixes = PrefixCache(self.pool_bytes) if reuse else None

    def info(self) -> dict[str, Any]:
        device = self.model.device
        return {
            "version": __version__,
            "model": self.settings.model,
            "kv_dtype": self.format_name,
            "dtype": str(self.model.module.dtype).removeprefix("torch."),
            "backend": f"transformers-{transformers.__version__}/sdpa",
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "bytes_per_token": self.bytes_per_token,
            "kv_capacity_tokens": int(self.pool_bytes / self.bytes_per_token),
            "block_size": BLOCK_SIZE,
            "prefix_caching": self.prefixes is not None,
            "chunk": self.settings.chunk,
            "max_context": self.model.max_context,
            "random_weights": self.settings.random_weights,
        }

    def generate(self, job: Job) -> Iterator[Step]:
        """Yield each token as soon as it exists. An aborted job just stops, with no ending."""
        if job.aborted.is_set():
            return
        started = time.perf_counter()
        cache, cached = self.open_cache(job)
        chunks = []
        size = job.chunk or self.settings.chunk or len(job.prompt)
        for position in range(cached, len(job.prompt), size):
            tokens = job.prompt[position : position + size]
            if job.echo:
                each = self.model.last_logits(tokens, position, cache, len(tokens))
                yield from self._echo(job, position, each)
                logits = each[-1]
            else:
                logits = self.model.forward(tokens, position, cache)
            self.model.synchronize()
            now = time.perf_counter()
            chunks.append(Chunk(len(tokens), (now - started) * 1000))
            started = now
            if job.aborted.is_set():
                return

        detokenizer = Detokenizer(self.model.tokenizer, job.prompt, job.stop)
        heeds_eos = not job.ignore_eos and job.forced is None
        eos_ids = self.model.eos_ids if heeds_eos else []
        for count in range(1, job.max_tokens + 1):
            may_stop = count > job.min_tokens
            if job.forced is None:
                token = _greedy(logits, banned=[] if may_stop else eos_ids)
            else:
                token = job.forced[count - 1]
            text = "" if token in eos_ids else detokenizer.push(token, may_stop=may_stop)
            stopped = token in eos_ids or detokenizer.stopped
            ending = None
            if stopped or count == job.max_tokens:
                text += detokenizer.flush()
                ending = Ending(
                    "stop" if stopped else "length", count, cached, chunks, held_bytes(cache)
                )
            yield Step(token, text, _logprobs(logits, token, job), ending)
            if count == 1:  # after the first token, so that it adds nothing to the wait for it
                self.keep_prefix(job, cache)
            if ending or job.aborted.is_set():
                return
            logits = self.model.forward([token], len(job.prompt) + count - 1, cache)

    def _echo(self, job: Job, position: int, logits: Tensor) -> Iterator[Step]:
        """Nothing comes before the first token, so it has no logprobs."""
        if position == 0:
            tokenizer = self.model.tokenizer
            text = str(tokenizer.decode(list(job.prompt))) if tokenizer else ""
            yield Step(job.prompt[0], text, None, None)
        for row, token in zip(logits, job.prompt[position + 1 :], strict=False):
            yield Step(token, "", _logprobs(row, token, job), None)

    def open_cache(self, job: Job) -> tuple[Cache, int]:
        """The cache that `job` starts from, and how many of its prompt's tokens that covers."""
        hit = self.prefixes.find(job.salt, job.prompt) if self.prefixes and not job.echo else None
        return hit or (self.new_cache(self.model.config), 0)

    def keep_prefix(self, job: Job, cache: Cache) -> None:
        if self.prefixes and isinstance(cache, StoredCache):
            self.prefixes.add(job.salt, job.prompt, cache)


def _greedy(logits: Tensor, banned: list[int]) -> int:
    if banned:
        logits = logits.clone()
        logits[banned] = -torch.inf
    return int(logits.argmax())


def _logprobs(logits: Tensor, token: int, job: Job) -> dict[int, float] | None:
    if job.logprobs is None:
        return None
    logprobs = logits.log_softmax(-1).clamp(min=_LOGPROB_FLOOR)
    if logprobs[token].isnan():
        raise MeasurementError("The model's logits are not finite, so they have no logprobs.")
    others = job.logprob_token_ids
    if others is None:
        others = logprobs.topk(job.logprobs).indices.tolist()
    ids = [token, *others]
    return dict(zip(ids, logprobs[ids].tolist(), strict=True))
