"""The steps in which two routes must arrive at the same place."""

import hashlib
import random
import tempfile
from pathlib import Path

from kvgate.core import InputError
from kvgate.embedded.identities import archive
from kvgate.embedded.identities.checks import same_bytes, same_logits, same_states, tolerance
from kvgate.embedded.identities.result import StepResult
from kvgate.embedded.identities.subject import Subject

_ONE_BY_ONE = 40  # more than a block, so that a packed format flushes on the way
_MEMORY_SHARE = 0.02


def reference(subject: Subject, result: StepResult) -> None:
    """A fresh full prefill answers from the memo, and a second one repeats it."""
    backend, expected = subject.backend, subject.reference
    prompt = subject.prompts.prefix + subject.prompts.question
    again = backend.feed(backend.new_cache(own=False), prompt, 0)
    same_logits(result, "second prefill", again, expected.logits, backend.dtype)
    if not subject.is_plain:
        first, second = subject.ask(backend.fork(subject.own)), subject.prefill(own=True)
        what = f"second prefill on {backend.kv}"
        same_logits(result, what, subject.ask(second), first, backend.dtype)
    result.show("prompt", len(prompt), "tokens")
    result.show("tolerance", tolerance(expected.logits, backend.dtype), "logits")
    result.notes.append(f"The reference answered {expected.text!r}.")


def prefix(subject: Subject, result: StepResult) -> None:
    """A cached prefix plus the question equals the reference, and can be used again."""
    backend = subject.backend
    held = backend.held_bytes(subject.plain)
    same_bytes(result, "cached prefix", held, backend.formula_bytes(subject.tokens))
    logits = subject.ask(backend.fork(subject.plain))
    same_logits(result, "cached prefix", logits, subject.reference.logits, backend.dtype)

    first = subject.reply(backend.fork(subject.own))
    second = subject.ask(backend.fork(subject.own))
    same_logits(result, f"second use of {backend.kv}", second, first.logits, backend.dtype)
    result.notes.append(f"From a prefix in {backend.kv} the answer was {first.text!r}.")
    if not subject.is_plain:
        result.notes.append("The plain cache was held against the reference and the formula.")


def serialize(subject: Subject, result: StepResult) -> None:
    """Saving and loading changes nothing, and a foreign or damaged file is refused."""
    backend = subject.backend
    origin = archive.Origin(
        backend=backend.name,
        model=backend.model,
        weights=backend.fingerprint(),
        dtype=backend.dtype,
        kv=backend.kv,
        prompt=hashlib.sha256(str(subject.prompts.prefix).encode()).hexdigest(),
    )
    payload = backend.dump(subject.own)
    with tempfile.TemporaryDirectory(prefix="kvgate-") as folder:
        path = Path(folder, "prefix.kvcache")
        archive.save(path, origin, payload)
        result.show("stored form", len(payload), "bytes")
        result.show("file", path.stat().st_size, "bytes")
        try:
            loaded = backend.restore(archive.load(path, origin), subject.tokens)
        except InputError as error:
            result.problems.append(f"The saved {backend.kv} cache did not load. {error}")
            return
        foreign = origin.model_copy(update={"weights": "0" * 64})
        result.require(_is_refused(path, foreign), "Another model's cache was loaded.")
        damaged = bytearray(path.read_bytes())
        damaged[len(damaged) // 2] ^= 1
        path.write_bytes(damaged)
        result.require(_is_refused(path, origin), "A file with a flipped bit was loaded.")
    result.require(
        backend.dump(loaded) == payload,
        f"loaded {backend.kv}: the stored form changed, and it must be equal bit for bit.",
    )
    expected = subject.ask(backend.fork(subject.own))
    same_logits(result, f"loaded {backend.kv}", subject.ask(loaded), expected, backend.dtype)


def keep_all(subject: Subject, result: StepResult) -> None:
    """Keeping every position through the sparse path changes nothing, in any order."""
    backend, positions = subject.backend, range(subject.tokens)
    shuffled = random.Random(0).sample(positions, len(positions))
    for what, order in ("all kept", list(positions)), ("all kept, shuffled", shuffled):
        logits = subject.ask(backend.select(subject.plain, order))
        same_logits(result, what, logits, subject.reference.logits, backend.dtype)


def append(subject: Subject, result: StepResult) -> None:
    """Appending many tokens at once equals appending them one by one."""
    backend = subject.backend
    bulk, stepwise = backend.fork(subject.plain), backend.fork(subject.plain)
    expected = subject.ask(bulk)
    for position, token in enumerate(subject.prompts.question, subject.tokens):
        logits = backend.feed(stepwise, [token], position)
    same_logits(result, "one by one", logits, expected, backend.dtype)
    same_states(result, "one by one", backend.states(stepwise), backend.states(bulk), backend.dtype)

    # Through the model, a lossy cache would feed its loss into later states, and differ rightly.
    singles = min(_ONE_BY_ONE, subject.tokens - 1)
    bulk = backend.replay(subject.plain, [subject.tokens])
    stepwise = backend.replay(subject.plain, [subject.tokens - singles, *[1] * singles])
    what = f"the same states one by one into {backend.kv}"
    same_logits(result, what, subject.ask(stepwise), subject.ask(bulk), backend.dtype)


def memory(subject: Subject, result: StepResult) -> None:
    """What a prefill leaves allocated is what its cache is measured to hold."""
    backend = subject.backend
    plain = backend.held_bytes(subject.plain)
    backend.held_bytes(subject.own)  # a first use may build tables that all later caches share
    cache, in_use = backend.allocate(lambda: subject.prefill(own=True))
    held = backend.held_bytes(cache)
    result.show("in use", in_use, "bytes")
    result.show("held by the cache", held, "bytes")
    result.require(
        held > 0 and abs(in_use - held) <= _MEMORY_SHARE * held,
        f"A prefill on {backend.kv} left {in_use:,} bytes in use, and its cache holds {held:,}. "
        f"The tolerance is {_MEMORY_SHARE:.0%}.",
    )
    if held:
        result.show("compression", plain / held, "x")


def _is_refused(path: Path, origin: archive.Origin) -> bool:
    try:
        archive.load(path, origin)
    except InputError:
        return True
    return False
