"""Logprobs for the scripted server: a seeded distribution for each context, moved by `drift`."""

import math
import random
import zlib


def distribution(script, context, position):
    seed = zlib.crc32(bytes(context))
    rng, fresh = random.Random(seed), random.Random()
    drift = script.get("drift", 0) * (position >= script.get("drift_from", 0))
    drift *= len(context) > script.get("drift_beyond", 0)
    drift *= 30 if context[8] == script.get("ruins") else 1
    if random.Random(bytes(context[:16])).random() < script.get("hit_share", 0):
        drift = script["hit_drift"]
    logits = [
        rng.gauss(0, 1.5) + drift * rng.gauss(0, 1) + script.get("noise", 0) * fresh.gauss(0, 1)
        for _ in range(12)
    ]
    total = math.log(sum(map(math.exp, logits)))
    return {token: script.get("logprob", logit - total) for token, logit in enumerate(logits)}


def echoed(server, prompt):
    """A prompt's tokens are likely if it ends with the answer to its own question."""
    question, _, ending = bytes(prompt).decode().rpartition(" =")
    logprob = -0.1 if server.answer(question + " =") == ending else -2.0
    own = [None, *[logprob] * len(prompt)][-1 if server.script.get("no_echo") else 0 :]
    logprobs = {"token_logprobs": own, "top_logprobs": [p and {"x": -0.1} for p in own]}
    choice = {"text": "x", "finish_reason": "length", "logprobs": logprobs}
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


def logprobs_reply(server, body):
    """Return a body and a status. `forces` names the one way of forced decoding that it has."""
    script, sampling = server.script, body.get("sampling_params")
    prompt = body["token_ids" if sampling else "prompt"]
    if (sampling or body)["logprobs"] > script.get("max_logprobs", 20):
        return {"error": "Requested sample logprobs are greater than max allowed"}, 400
    if body.get("echo"):
        return echoed(server, prompt), 200
    replays = sampling and script.get("forces") == "replay"
    if sampling and not replays and not script.get("old_route"):
        return {"error": "Forbidden"}, 403
    forced = sampling["trace_decode_token_ids"] if replays else None
    if script.get("forces") == "processor" and "vllm_xargs" in body:
        length, *forced = map(int, body["vllm_xargs"]["kvgate_forced"].split(","))
        assert length == len(prompt)
    if script.get("forces") == "embedded":
        forced = body.get("kvgate_forced_token_ids")
    if forced and "decode_fails" in script:
        return {"error": "the decode kernel faulted"}, 500
    if script.get("overflows"):
        return {"error": "Out of range float values are not JSON compliant: nan"}, 400
    text = forced or [0] * (sampling or body)["max_tokens"]
    cached = {"cached_tokens": server.cached_tokens(prompt, body.get("cache_salt"))}
    if when := script.get("drifts_when"):
        applies = {
            "hit": cached["cached_tokens"],
            "decode": len(text) > 1,
            "prefill": len(prompt) > 8,
            "chunked": int(server.chunk or 8192) < len(prompt),
        }
        script = script if applies[when] else script | {"drift": 0}
    rows = [distribution(script, [*prompt, *text[:n], 0], n) for n in range(len(text))]
    if forced and script.get("processed_logprobs"):
        rows = [dict.fromkeys(row, -9999.0) | {t: 0.0} for t, row in zip(text, rows, strict=True)]
    elif forced and "surprise" in script:
        rows = [row | {t: -8 - script["surprise"]} for t, row in zip(text, rows, strict=True)]
    if sampling:

        def named(token):
            return (
                {"token": f"token_id:{token}"} if script.get("old_route") else {"token_id": token}
            )

        content = [
            named(t)
            | {"logprob": row.get(t)}
            | {"top_logprobs": [named(k) | {"logprob": p} for k, p in row.items()]}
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
    usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": cached}
    choice = {"text": "x", "finish_reason": "length", "logprobs": logprobs}
    return {"choices": [choice], "usage": usage}, 200
