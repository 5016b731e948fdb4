"""A user's own transformers cache, named by an import path."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import Cache, PreTrainedConfig

from kvgate.core import InputError, one_line
from kvgate.embedded.model import Model

_SIGNATURE = "Name a class or function that takes the model's config, or nothing."
_UPDATE = "Its update() must take *args and **kwargs, and states of [1, heads, tokens, head size]."


def import_factory(path: str) -> Callable[[PreTrainedConfig], Cache]:
    fix = (
        "Check the name, and put the module's folder on PYTHONPATH: "
        'in a profile, give the arm env = { PYTHONPATH = "./" }.'
    )
    with _blaming(f"Cannot import the cache {path}", fix):
        target = pkgutil.resolve_name(path)
    if not callable(target):
        raise InputError(f"{path} is a {type(target).__name__}, not a cache factory. {_SIGNATURE}")

    def new_cache(config: PreTrainedConfig) -> Cache:
        with _blaming(f"Cannot make a cache from {path}", _SIGNATURE):
            cache = _call(target, config)
        if not isinstance(cache, Cache):
            raise InputError(
                f"{path} gave a {type(cache).__name__}. Make it give a transformers.Cache."
            )
        return cache

    return new_cache


def try_out(path: str, new_cache: Callable[[PreTrainedConfig], Cache], model: Model) -> None:
    """Refuse a cache that would fail every request, or give wrong replies in silence."""
    cache, samples = new_cache(model.config), model.sample_states()
    tokens = samples[0][0].shape[2]
    for fed in tokens, 2 * tokens:
        for index, (keys, values) in enumerate(samples):
            with _blaming(f"{path} failed in update()", _UPDATE):
                lengths = [part.shape[2] for part in cache.update(keys, values, index)]
            # The engine's attention has no mask, so it would attend to empty slots.
            if not all(tokens <= length <= fed for length in lengths):
                raise InputError(
                    f"After {fed} tokens, update() of {path} returned {lengths[0]}. Make it return "
                    "the tokens that it holds and then the new ones, with no empty slots."
                )
    cache = new_cache(model.config)
    if cache.get_seq_length():
        raise InputError(f"{path} gave a cache that holds tokens. Make a new one on every call.")
    with _blaming(f"{path} failed in a forward pass", _UPDATE):
        model.forward([0, 0], 0, cache)
        model.forward([0], 2, cache)


def _call(target: Callable[..., object], config: PreTrainedConfig) -> object:
    parameters = inspect.signature(target).parameters
    named = parameters.get("config")
    if named and named.kind is not named.POSITIONAL_ONLY:
        return target(config=config)
    required = [
        each
        for each in parameters.values()
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return target(config) if named or len(required) == 1 else target()


@contextmanager
def _blaming(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        cause = one_line(f"{type(error).__name__}: {error}", limit=400).rstrip(".")
        raise InputError(f"{what}: {cause}. {fix}") from error
