"""Ways to get the next-token distribution at each position while the stored cache is read.

Prompt logprobs are not one: many formats attend to fresh keys and values during a prefill.
"""

import math
import secrets
import sys
from collections.abc import Awaitable
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from kvgate.core import MeasurementError
from kvgate.servers import Client, Reply, RequestError
from kvgate.servers.client import GREEDY
from kvgate.servers.engines import ENGINES

Tops = list[dict[str, float]]


class NoHit(MeasurementError):
    """The portable method has no proof that a request read the stored cache."""


class Reading(NamedTuple):
    tops: Tops
    loss: float | None
    """The mean of minus the logprob of the document's own tokens, if the server gave them all."""
    first: dict[str, float]
    """The distribution at the end of the prefill, which `tops` leaves out."""


class Method(Protocol):
    def __call__(
        self, client: Client, prompt: list[int], text: list[int], top: int, salt: str = ""
    ) -> Awaitable[Reading]:
        """With no `salt`, everything is computed anew."""


# vLLM's stand-in for the logprob of a token that cannot be sampled.
_MASKED = -9999


async def forced(
    client: Client, prompt: list[int], text: list[int], top: int, salt: str = ""
) -> Reading:
    """The embedded engine feeds the document one decode step at a time."""
    return await _forced_completion(client, prompt, text, top, salt, kvgate_forced_token_ids=text)


async def processed(
    client: Client, prompt: list[int], text: list[int], top: int, salt: str = ""
) -> Reading:
    """So does a vLLM that kvgate has launched, through `kvgate_vllm_hooks`."""
    fields = forcing_fields(client, prompt, text)
    reading = await _forced_completion(client, prompt, text, top, salt, **fields)
    if any(min(row.values()) <= _MASKED for row in reading.tops):
        raise client.invalid("gave logprobs from after its logits processors", refused=True)
    return reading


def has_forcing_hook(client: Client) -> bool:
    is_hooked = client.attestation.source is not None
    return is_hooked and ENGINES[client.arm.engine].forces_decoding


def forcing_fields(client: Client, prompt: list[int], text: list[int]) -> dict[str, Any]:
    asked = {"kvgate_forced": ",".join(map(str, [len(prompt), *text]))}
    return {"vllm_xargs": client.arm.extra_body.get("vllm_xargs", {}) | asked}


async def _forced_completion(
    client: Client, prompt: list[int], text: list[int], top: int, salt: str, **fields: Any
) -> Reading:
    reply = await client.complete(prompt, len(text), **_asking(top, salt), **fields)
    if (reply.choice.get("logprobs") or {}).get("tokens") != [f"token_id:{t}" for t in text]:
        raise client.invalid("did not decode the tokens that it was given", refused=True)
    tops = _tops(client, reply, len(text))
    own = [row.get(str(token)) for row, token in zip(tops, text, strict=True)]
    return Reading(tops[1:], _loss(own[1:]), tops[0])


async def replayed(
    client: Client, prompt: list[int], text: list[int], top: int, salt: str = ""
) -> Reading:
    """vLLM does the same with --enable-scale-out and --enable-trace-replay."""
    sampling = GREEDY | {"trace_decode_token_ids": text, "max_tokens": len(text), "logprobs": top}
    salt = salt or secrets.token_hex(8)
    body = {"token_ids": prompt, "cache_salt": salt, "sampling_params": sampling}
    data = await client.post("/inference/v1/generate", body)
    try:
        steps = data["choices"][0]["logprobs"]["content"]
        if [_token_id(step) for step in steps] != [str(token) for token in text]:
            raise client.invalid("did not decode the tokens that it was given", refused=True)
        rows = [_replayed_top(step) for step in steps]
    except (LookupError, TypeError, AttributeError):
        raise client.invalid("sent no logprobs for a forced decode") from None
    own = [step.get("logprob") for step in steps]
    first, *tops = _checked(client, rows, len(text))
    return Reading(tops, _loss(own[1:]), first)


def _loss(logprobs: list[Any]) -> float | None:
    is_whole = all(isinstance(p, int | float) and _MASKED < p <= 1e-3 for p in logprobs)
    return -fmean(logprobs) if logprobs and is_whole else None


def _token_id(entry: dict[str, Any]) -> str:
    """Up to 0.31, vLLM's generate route names a token only as `token_id:N`."""
    if "token_id" in entry:
        return str(entry["token_id"])
    return str(entry["token"].removeprefix("token_id:"))


def _replayed_top(step: dict[str, Any]) -> dict[str, float]:
    row = {_token_id(entry): entry["logprob"] for entry in step["top_logprobs"]}
    # Those versions also cut the list at k with the forced token in it. If that comes last, it
    # may lie far below the k-th, and would pass for a bound on the tokens that are not listed.
    if "token_id" not in step and len(row) > 2 and min(row, key=row.__getitem__) == _token_id(step):
        del row[_token_id(step)]
    return row


async def portable(
    client: Client, prompt: list[int], text: list[int], top: int, salt: str = ""
) -> Reading:
    """One request for each position, each on top of the cached prefix."""
    body = _asking(top, salt)
    tops = []
    (first,) = _tops(client, await client.complete(prompt, 1, **body), 1)
    for position in range(1, len(text)):
        reply = await client.complete(prompt + text[:position], 1, **body)
        if (reply.cached_tokens or 0) < len(prompt) / 2:
            raise NoHit(
                f"the server for {client.name} reports {reply.cached_tokens} cached tokens at "
                f"position {position}, so nothing proves that it read its stored cache. Turn on "
                "prefix caching and its reporting, and use a length above the block size."
            )
        tops += _tops(client, reply, 1)
    return Reading(tops, None, first)  # the next token is listed only where it is a likely one


# A baseline stores its method as an index of this, so a new one goes last.
METHODS: dict[str, Method] = {
    "forced decoding": forced,
    "forced decoding by trace replay": replayed,
    "portable (a request for each position on the cached prefix, which may not reach the "
    "decode kernel)": portable,
    "forced decoding by a logits processor": processed,
}
PORTABLE = 2


async def best_method(
    client: Client, document: list[int], top: int, first: int | None, *, must_force: bool = False
) -> int:
    """Probe, since servers ignore fields that they do not know. Return an index of METHODS."""
    methods = list(METHODS.values())
    numbers = [number for number in range(len(methods)) if number != PORTABLE]
    refusals = {}
    for number in sorted(numbers, key=lambda number: number != first):
        try:
            await methods[number](client, document[:8], document[-1:-9:-1], top)
        except RequestError as error:
            if not error.refused:  # a broken decode path must not be stepped around
                raise
            refusals[methods[number]] = error
        else:
            return number
    if must_force:
        refusal = refusals[processed]
        refusal.args = (
            f"{refusal}. It cannot be made to decode a given text, so drift may miss its decode "
            "kernel. Look for 'kvgate: the hook' in its log, and remove any --logprobs-mode. To "
            "accept that, set portable = true in [drift]",
        )
        raise refusal
    return PORTABLE


async def own_reply(
    client: Client, prompt: list[int], most: int, top: int
) -> tuple[list[int], Tops]:
    """Return a greedy reply, up to its end token, and the distribution at each of its tokens."""
    reply = await client.complete(prompt, most, **_asking(top, "") | {"ignore_eos": False})
    try:
        logprobs = reply.choice["logprobs"]
        if "content" in logprobs:
            text = [int(step["id"]) for step in logprobs["content"]]
        else:
            text = [int(_key(token)) for token in logprobs["tokens"]]
    except (LookupError, TypeError, AttributeError, ValueError):
        text = []
    if not text:
        raise client.invalid("does not name its reply's tokens by their ids")
    return text, _tops(client, reply, len(text))


def _asking(top: int, salt: str) -> dict[str, Any]:
    # Text keys collide. A new salt makes a second pass compute everything again.
    return {
        "logprobs": top,
        "return_tokens_as_token_ids": True,
        "cache_salt": salt or secrets.token_hex(8),
        "ignore_eos": True,
    }


def _tops(client: Client, reply: Reply, count: int) -> Tops:
    try:
        logprobs = reply.choice["logprobs"]
        if "content" in logprobs:  # llama.cpp gives a completion's in the chat shape
            steps = logprobs["content"]
            rows = [{str(t["id"]): t["logprob"] for t in s["top_logprobs"]} for s in steps]
        else:
            steps = logprobs["top_logprobs"]
            rows = [{_key(t): p for t, p in row.items()} for row in steps]
    except (LookupError, TypeError, AttributeError):
        raise client.invalid("sent no top_logprobs") from None
    return _checked(client, rows, count)


def _key(token: str) -> str:
    """Interned, since a cell that decodes far holds millions of them."""
    return sys.intern(token.removeprefix("token_id:"))


def _checked(client: Client, rows: Tops, count: int) -> Tops:
    if len(rows) != count:
        raise client.invalid(f"sent logprobs for {len(rows)} positions, not {count}")
    for position, row in enumerate(rows):
        finite = all(isinstance(p, int | float) and -math.inf < p <= 1e-3 for p in row.values())
        if len(row) < 2 or not finite or not 1e-4 < sum(map(math.exp, row.values())) < 1.05:
            error = client.invalid(f"sent logprobs that are no distribution at position {position}")
            error.is_not_finite = True
            raise error
    return rows
