"""The steps that take something away, and check that exactly that is gone."""

import math
import random
from itertools import pairwise

import numpy as np

from kvgate.embedded.identities.backend import ITEM_BYTES
from kvgate.embedded.identities.checks import (
    largest_difference,
    same_bytes,
    same_states,
    tolerance,
)
from kvgate.embedded.identities.result import StepResult
from kvgate.embedded.identities.subject import Reply, Subject

_BITS = 8, 4, 2
_SHARES = {"half": 2, "quarter": 4}
_SINKS = 4


def quantize(subject: Subject, result: StepResult) -> None:
    """Each width holds the bytes of its formula, and fewer bits drift further."""
    backend = subject.backend
    # Against the same route unquantized, so that a width that does nothing drifts by exactly 0.
    exact = subject.ask(backend.fork(subject.plain))
    drifts = []
    for bits in _BITS:
        what, cache = f"{bits} bits", backend.quantize(subject.plain, bits)
        held = backend.held_bytes(cache)
        same_bytes(result, what, held, backend.formula_bytes(subject.tokens, bits))
        result.show(f"{what}: compression", backend.held_bytes(subject.plain) / held, "x")
        reply = subject.reply(cache)
        _report(subject, result, what, reply)
        # Over the whole vocabulary, since one logit can land close by luck.
        drifts.append(float(np.std(reply.logits - exact)))
        if math.isfinite(drifts[-1]):
            result.show(f"{what}: drift", drifts[-1], "logits")
    result.require(
        all(less < more for less, more in pairwise([0, *drifts])),
        "Drift at 8, 4 and 2 bits must rise strictly from above 0, and it is "
        f"{', '.join(f'{drift:.3g}' for drift in drifts)}.",
    )


def evict(subject: Subject, result: StepResult) -> None:
    """Exactly the chosen tokens stay, new ones are numbered as before, and a lost fact is lost."""
    backend, tokens = subject.backend, subject.tokens
    whole = backend.fork(subject.plain)
    subject.ask(whole)
    states = backend.states(whole)
    asked = slice(-len(subject.prompts.question), None)
    token_bytes = backend.numbers_per_token * ITEM_BYTES[backend.dtype]
    for what, kept in _choices(tokens).items():
        cache = backend.select(subject.plain, kept)
        same_bytes(result, what, backend.held_bytes(cache), len(kept) * token_bytes)
        same_states(result, what, backend.states(cache), [each[:, kept] for each in states], None)

        # The first layer's keys depend on a token and its position, and on nothing before it.
        probe = backend.fork(cache)
        subject.ask(probe)
        found, expected = backend.states(probe)[0][:, asked], states[0][:, asked]
        same_states(result, f"{what}, the question's positions", [found], [expected], backend.dtype)

        reply = subject.reply(cache)
        _report(subject, result, what, reply)
        if set(subject.prompts.fact).isdisjoint(kept):
            _require_ignorance(subject, result, f"{what}, without the fact's tokens", reply)


def no_document(subject: Subject, result: StepResult) -> None:
    """Without the memo the model does not know, so the other steps' answers came from a cache."""
    reply = subject.reply_cold(subject.prompts.bare)
    what, expected = "no document", subject.reference.logits
    _report(subject, result, what, reply)
    _require_ignorance(subject, result, what, reply)
    difference = largest_difference(reply.logits, expected)
    limit = tolerance(expected, subject.backend.dtype)
    result.require(
        difference > limit,
        f"{what}: logits differ by only {difference:.3g}, so the tolerance of {limit:.3g} "
        "could hide the loss of the whole memo.",
    )


def _choices(tokens: int) -> dict[str, list[int]]:
    choices = {}
    for name, divisor in _SHARES.items():
        count = tokens // divisor
        recent = range(tokens - count + _SINKS, tokens)
        choices[f"{name}, sinks and recent"] = [*range(_SINKS), *recent]
        choices[f"{name}, random"] = sorted(random.Random(0).sample(range(tokens), count))
    return choices


def _report(subject: Subject, result: StepResult, what: str, reply: Reply) -> None:
    difference = largest_difference(reply.logits, subject.reference.logits)
    result.require(math.isfinite(difference), f"{what}: the logits are not finite.")
    if math.isfinite(difference):
        result.show(f"{what}: largest difference", difference, "logits")
    verdict = "right" if subject.knows(reply) else "wrong"
    result.notes.append(f"{what}: answered {reply.text!r} ({verdict}).")


def _require_ignorance(subject: Subject, result: StepResult, what: str, reply: Reply) -> None:
    result.require(
        not subject.knows(reply),
        f"{what}: the model still answered {reply.text!r}, so the fact reached it another way.",
    )
