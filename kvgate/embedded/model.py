"""A loaded language model, as a function from tokens and a cache to the next token's logits."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from kvgate.core import InputError

# cuDNN plans its attention anew for each key length, which on decode is every step.
_DECODE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Model:
    def __init__(
        self, module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, max_context: int
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.max_context = max_context
        self.config = module.config.get_text_config(decoder=True)
        self.device = module.device
        self.vocab_size: int = self.config.vocab_size
        self.eos_ids = self._eos_ids()
        # Under the wrong name the cache would vanish into **kwargs and go unused.
        parameters = inspect.signature(module.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def forward(self, tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        """Feed `tokens` from `position` on: a cache that evicts holds fewer than came before."""
        return self.last_logits(tokens, position, cache, 1)[0]

    @torch.inference_mode()
    def last_logits(self, tokens: Sequence[int], position: int, cache: Cache, count: int) -> Tensor:
        """The same, with the logits after each of the last `count` tokens."""
        positions = torch.arange(position, position + len(tokens), device=self.device)
        with self._kernels(len(tokens)):
            output = self.module(
                input_ids=torch.tensor(tokens, dtype=torch.long, device=self.device)[None],
                position_ids=positions[None],
                use_cache=True,
                logits_to_keep=count,
                **{self._cache_argument: cache},
            )
        logits: Tensor = output.logits[0, -count:].float()
        return logits

    def sample_states(self) -> list[tuple[Tensor, Tensor]]:
        """Run two tokens, which warms the model up and shows what each layer really caches."""
        cache = DynamicCache()
        self.forward([0, 0], 0, cache)
        layers: list[Any] = cache.layers
        if [layer.get_seq_length() for layer in layers] != [2] * self.config.num_hidden_layers:
            raise InputError(
                f"The embedded engine cannot serve {self.module.name_or_path}: not every layer "
                "caches its own keys and values. Use a vLLM profile for this model."
            )
        return [(layer.keys, layer.values) for layer in layers]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _kernels(self, tokens: int) -> AbstractContextManager[object]:
        decoding_on_cuda = tokens == 1 and self.device.type == "cuda"
        return sdpa_kernel(_DECODE_KERNELS) if decoding_on_cuda else nullcontext()

    def _eos_ids(self) -> list[int]:
        found: set[int] = set()
        for source in self.module.generation_config, self.config, self.tokenizer:
            ids = getattr(source, "eos_token_id", None)
            if ids is not None:
                found.update([ids] if isinstance(ids, int) else ids)
        return sorted(token for token in found if 0 <= token < self.vocab_size)
