"""Load a model and its tokenizer, or say why the engine cannot serve it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from kvgate.core import InputError, one_line
from kvgate.embedded.attention import ATTENTION
from kvgate.embedded.linear import use_onednn
from kvgate.embedded.model import Model
from kvgate.embedded.settings import DEFAULT_DTYPE, Settings

_WEIGHT_SEED = 0


def load_model(settings: Settings) -> Model:
    device = _device(settings.device)
    with _loading("config", settings, "Give --model a Hugging Face id or a model's folder."):
        config = transformers.AutoConfig.from_pretrained(
            settings.model, revision=settings.revision, trust_remote_code=False
        )
    text_config = config.get_text_config(decoder=True)
    max_context = _max_context(text_config, settings.max_context)
    if reason := _unsupported(config, text_config, max_context):
        raise InputError(
            f"The embedded engine cannot serve {settings.model}: {reason}. "
            "It needs full causal attention in every layer; use a vLLM profile for this model."
        )
    module = _module(config, settings, device)
    return Model(module, _tokenizer(settings), max_context)


def _device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} sees no CUDA device. "
            "Install a CUDA build of torch, or use --device cpu."
        )
    return name


def _max_context(config: PreTrainedConfig, asked: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if asked and limit and asked > limit:
        raise InputError(f"--max-context {asked} is beyond the model's. Use at most {limit}.")
    if chosen := asked or limit:
        return chosen
    raise InputError("The model's config states no context length. Give --max-context.")


def _unsupported(config: PreTrainedConfig, text: PreTrainedConfig, max_context: int) -> str | None:
    models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or type(config) not in models:
        return f"{config.model_type} is not a decoder-only language model"
    if getattr(text, "kv_lora_rank", None):
        return "it uses multi-head latent attention"
    window = getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention"]) - {"full_attention"}
    if others := kinds - {"sliding_attention", "chunked_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if kinds and window and window < max_context:
        return f"its attention has a sliding window, which --max-context {window} would stay inside"
    model_class: Any = models[type(config)]
    if not model_class._supports_attention_backend:
        return f"{model_class.__name__} does not use transformers' attention interface"
    return None


def _module(config: PreTrainedConfig, settings: Settings, device: str) -> PreTrainedModel:
    factory: Any = transformers.AutoModelForCausalLM
    dtype = getattr(torch, settings.dtype or DEFAULT_DTYPE[device])
    options = {"dtype": dtype, "attn_implementation": ATTENTION, "trust_remote_code": False}
    if settings.random_weights:
        torch.manual_seed(_WEIGHT_SEED)
        with torch.device(device):
            module = factory.from_config(config, **options)
    else:
        with _loading("weights", settings, "For timing alone, --random-weights needs none."):
            module = factory.from_pretrained(
                settings.model, config=config, revision=settings.revision, **options
            ).to(device)
    use_onednn(module)
    return cast(PreTrainedModel, module.eval())


def _tokenizer(settings: Settings) -> PreTrainedTokenizerBase | None:
    try:
        with _loading("tokenizer", settings, "Put its tokenizer files beside the weights."):
            tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
                settings.model, revision=settings.revision, trust_remote_code=False
            )
            # With no files, transformers can build a tokenizer of special tokens alone.
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no vocabulary")
    except InputError:
        if settings.random_weights:
            return None
        raise
    return tokenizer


@contextmanager
def _loading(part: str, settings: Settings, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        cause = one_line(" ".join(str(error).split()), limit=400).rstrip(".")
        raise InputError(f"Cannot load the {part} of {settings.model}: {cause}. {fix}") from error
