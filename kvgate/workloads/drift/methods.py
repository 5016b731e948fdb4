"""Ways to get the next-token distribution at each position while the stored cache is read.

Prompt logprobs are not one: many formats attend to fresh keys and values during a prefill.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from kvgate.client import GREEDY, RequestError

if TYPE_CHECKING:
    from kvgate.client import Client
    from kvgate.replies import Reply

Tops = list[dict[str, float]]
Method = Callable[["Client", list[int], list[int], int], Awaitable[Tops]]


async def forced(client: Client, prompt: list[int], text: list[int], top: int) -> Tops:
    """The embedded engine feeds the document one decode step at a time."""
    reply = await client.complete(prompt, len(text), **_asking(top), kvgate_forced_token_ids=text)
    if (reply.choice.get("logprobs") or {}).get("tokens") != [f"token_id:{t}" for t in text]:
        raise client.invalid("did not decode the tokens that it was given", refused=True)
    return _tops(client, reply, len(text))[1:]


async def replayed(client: Client, prompt: list[int], text: list[int], top: int) -> Tops:
    """vLLM does the same with --enable-scale-out and --enable-trace-replay."""
    sampling = GREEDY | {"trace_decode_token_ids": text, "max_tokens": len(text), "logprobs": top}
    body = {"token_ids": prompt, "cache_salt": secrets.token_hex(8), "sampling_params": sampling}
    data = await client.post("/inference/v1/generate", body)
    try:
        steps = data["choices"][0]["logprobs"]["content"]
        if [step["token_id"] for step in steps] != text:
            raise client.invalid("did not decode the tokens that it was given", refused=True)
        rows = [{str(t["token_id"]): t["logprob"] for t in s["top_logprobs"]} for s in steps]
    except (LookupError, TypeError):
        raise client.invalid("sent no logprobs for a forced decode") from None
    return _checked(client, rows, len(text))[1:]


async def portable(client: Client, prompt: list[int], text: list[int], top: int) -> Tops:
    """One request for each position, each on top of the cached prefix."""
    body, tops = _asking(top), []
    await client.complete(prompt, 1, **body)
    for position in range(1, len(text)):
        reply = await client.complete(prompt + text[:position], 1, **body)
        if (reply.cached_tokens or 0) < len(prompt) / 2:
            raise client.invalid(
                f"reports {reply.cached_tokens} cached tokens at position {position}, so nothing "
                "proves that it read its stored cache. Turn on prefix caching and its reporting, "
                "and use a length above the block size"
            )
        tops += _tops(client, reply, 1)
    return tops


METHODS: dict[str, Method] = {
    "forced decoding": forced,
    "forced decoding by trace replay": replayed,
    "portable (a request for each position on the cached prefix, which may not reach the "
    "decode kernel)": portable,
}


async def best_method(client: Client, document: list[int], top: int) -> int:
    """Probe, since servers ignore fields that they do not know. Return an index of METHODS."""
    for number, method in enumerate((forced, replayed)):
        try:
            await method(client, document[:8], document[-1:-9:-1], top)
        except RequestError as error:
            if not error.refused:  # a broken decode path must not be stepped around
                raise
        else:
            return number
    return len(METHODS) - 1


def _asking(top: int) -> dict[str, Any]:
    # Text keys collide. The salt makes a second pass compute everything again.
    salt = secrets.token_hex(8)
    return {
        "logprobs": top,
        "return_tokens_as_token_ids": True,
        "cache_salt": salt,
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
            rows = [{t.removeprefix("token_id:"): p for t, p in row.items()} for row in steps]
    except (LookupError, TypeError, AttributeError):
        raise client.invalid("sent no top_logprobs") from None
    return _checked(client, rows, count)


def _checked(client: Client, rows: Tops, count: int) -> Tops:
    if len(rows) != count:
        raise client.invalid(f"sent logprobs for {len(rows)} positions, not {count}")
    for position, row in enumerate(rows):
        finite = all(isinstance(p, int | float) and -math.inf < p <= 1e-3 for p in row.values())
        if len(row) < 2 or not finite or not 1e-4 < sum(map(math.exp, row.values())) < 1.05:
            raise client.invalid(f"sent logprobs that are no distribution at position {position}")
    return rows
