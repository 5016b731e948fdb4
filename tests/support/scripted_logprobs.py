"""Logprobs for the scripted server: a seeded distribution for each context, moved by `drift`."""

import math
import random
import zlib


def distribution(script, context, position):
    seed = zlib.crc32(bytes(context))
    rng, fresh = random.Random(seed), random.Random()
    drift = script.get("drift", 0) * (position >= script.get("drift_from", 0))
    drift *= 30 if context[8] == script.get("ruins") else 1
    logits = [
        rng.gauss(0, 1.5) + drift * rng.gauss(0, 1) + script.get("noise", 0) * fresh.gauss(0, 1)
        for _ in range(12)
    ]
    total = math.log(sum(map(math.exp, logits)))
    return {token: script.get("logprob", logit - total) for token, logit in enumerate(logits)}


def logprobs_reply(server, body):
    """Return a body and a status. `forces` names the one way of forced decoding that it has."""
    script, sampling = server.script, body.get("sampling_params")
    prompt = body["token_ids" if sampling else "prompt"]
    if sampling and script.get("forces") != "replay":
        return {"error": "Forbidden"}, 403
    forced = sampling["trace_decode_token_ids"] if sampling else None
    if script.get("forces") == "embedded":
        forced = body.get("kvgate_forced_token_ids")
    if forced and "decode_fails" in script:
        return {"error": "the decode kernel faulted"}, 500
    text = forced or [0] * body["max_tokens"]
    rows = [distribution(script, [*prompt, *text[:n], 0], n) for n in range(len(text))]
    if sampling:
        content = [
            {"token_id": t, "top_logprobs": [{"token_id": k, "logprob": p} for k, p in row.items()]}
            for t, row in zip(text, rows, strict=True)
        ]
        return {"choices": [{"logprobs": {"content": content}}]}, 200
    logprobs = {
        "tokens": [f"token_id:{token}" for token in text],
        "top_logprobs": [{f"token_id:{k}": p for k, p in row.items()} for row in rows],
    }
    if script.get("chat_shaped"):
        tops = [[{"id": k, "token": "x", "logprob": p} for k, p in row.items()] for row in rows]
        logprobs = {"content": [{"top_logprobs": top} for top in tops]}
    cached = {"cached_tokens": server.cached_tokens(prompt, body.get("cache_salt"))}
    usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": cached}
    choice = {"text": "x", "finish_reason": "length", "logprobs": logprobs}
    return {"choices": [choice], "usage": usage}, 200
