import time

import pytest
import torch
import transformers

from kvgate.core.errors import InputError, MeasurementError
from kvgate.embedded.engine import Engine
from kvgate.embedded.generation import Job


def run(engine, tokens, max_tokens=6, **options):
    options = {"ignore_eos": True, "logprobs": 0, **options}
    return list(engine.generate(Job(tokens, max_tokens, **options)))


def cached(engine, tokens, **options):
    return run(engine, tokens, 1, **options)[-1].ending.cached_tokens


def assert_same(steps, others):
    assert [step.token for step in steps] == [step.token for step in others]
    for step, other in zip(steps, others, strict=True):
        assert step.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def test_auto_matches_transformers_generate(make_engine, prompt):
    engine = make_engine()
    steps = run(engine, prompt(200), 12)
    engine.model.module.set_attn_implementation("eager")
    expected = engine.model.module.generate(
        torch.tensor([prompt(200)]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert [step.token for step in steps] == expected[0, 200:].tolist()


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "phi3", "qwen2", "qwen3"])
def test_other_architectures_match_their_own_attention(make_engine, prompt, tmp_path, kind):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **shape, **heads)
    config.save_pretrained(tmp_path)
    engine = make_engine(model=str(tmp_path), max_context=512, chunk=40)
    last = run(engine, prompt(100), 2, forced=[7, 8], logprob_token_ids=range(256))[-1]
    engine.model.module.set_attn_implementation("eager")
    logits = engine.model.module(torch.tensor([[*prompt(100), 7]])).logits[0, -1]
    assert last.logprobs == pytest.approx(dict(enumerate(logits.log_softmax(0).tolist())), abs=1e-4)


@pytest.mark.parametrize(("chunk", "sizes"), [(64, [64, 64, 1]), (100, [100, 29])])
def test_chunked_equals_unchunked_on_auto(make_engine, prompt, chunk, sizes):
    steps = run(make_engine(chunk=chunk), prompt(129))
    assert [part.tokens for part in steps[-1].ending.chunks] == sizes
    assert_same(steps, run(make_engine(), prompt(129)))


def test_chunks_cover_the_wait_for_the_first_token(make_engine, prompt):
    engine, job = make_engine(chunk=256), Job(prompt(2000), 1)
    shares = []
    for _ in range(3):
        started = time.perf_counter()
        step = next(engine.generate(job))
        waited_ms = (time.perf_counter() - started) * 1000
        shares.append(sum(chunk.ms for chunk in step.ending.chunks) / waited_ms)
    assert 0.9 < max(shares) <= 1


@pytest.mark.parametrize(("length", "hit"), [(32, 0), (33, 32), (255, 224), (256, 224), (257, 256)])
def test_warm_equals_cold_on_auto_and_skips_the_prefix(make_engine, prompt, length, hit):
    engine = make_engine()
    cold, warm = run(engine, prompt(length)), run(engine, prompt(length))
    assert_same(warm, cold)
    assert (cold[-1].ending.cached_tokens, warm[-1].ending.cached_tokens) == (0, hit)
    assert [chunk.tokens for chunk in warm[-1].ending.chunks] == [length - hit]
    assert warm[-1].ending.cache_bytes == cold[-1].ending.cache_bytes


@pytest.mark.parametrize(("kv", "more", "hit"), [("auto", 10, 288), ("int4_kivi", 10, 192)])
def test_a_shared_opening_hits_as_far_as_the_format_can_be_cut(make_engine, prompt, kv, more, hit):
    engine = make_engine(kv)
    run(engine, prompt(600))
    assert cached(engine, prompt(600)[:300] + prompt(more, seed=1)) == hit
    assert cached(engine, prompt(600)[:300] + prompt(400, seed=2)) == 288


def test_another_salt_misses_and_the_cache_can_be_off(make_engine, prompt):
    engine = make_engine()
    assert [cached(engine, prompt(70), salt=salt) for salt in ("a", "b", None, "a")] == [
        0,
        0,
        0,
        64,
    ]
    engine = make_engine(prefix_cache=False)
    assert [cached(engine, prompt(70)) for _ in range(2)] == [0, 0]


def test_the_pool_drops_the_least_recently_used(make_engine, prompt):
    engine = make_engine(pool_mib=1)
    assert engine.info()["kv_capacity_tokens"] == 1024
    hits = [cached(engine, prompt(400, seed)) for seed in (1, 2, 1, 3, 1, 2)]
    assert hits == [0, 0, 384, 0, 384, 0]
    assert [cached(engine, prompt(1100)), cached(engine, prompt(400, 2))] == [0, 384]
    assert engine.prefixes.size <= 2**20


@pytest.mark.parametrize("side", ["key_store", "value_store"])
@pytest.mark.parametrize("kv", ["auto", "fp8", "int8_kivi", "int4_kivi", "int2_kivi"])
def test_decode_reads_the_stored_bytes(make_engine, prompt, kv, side):
    engine = make_engine(kv)
    cache = engine.new_cache(engine.model.config)
    engine.model.forward(prompt(300), 0, cache)
    healthy = engine.model.forward([7], 300, cache.fork(300))
    assert torch.equal(engine.model.forward([7], 300, cache.fork(300)), healthy)
    store = getattr(cache.layers[0], side)
    stored = store.data if kv == "auto" else store.codes if kv == "fp8" else store.blocks.codes
    with torch.inference_mode():
        stored.zero_()
    assert (engine.model.forward([7], 300, cache) - healthy).abs().max() > 0.1


def test_fewer_bits_drift_further(make_engine, prompt):
    options = {"forced": prompt(16, seed=1), "logprob_token_ids": range(256)}

    def table(kv):
        steps = run(make_engine(kv), prompt(400), 16, **options)
        assert [step.token for step in steps] == options["forced"]
        return torch.tensor([[step.logprobs[token] for token in range(256)] for step in steps])

    exact = table("auto")
    drift = [(table(f"int{bits}_kivi") - exact).abs().mean() for bits in (8, 4, 2)]
    assert 0 < drift[0] < drift[1] < drift[2]


def test_forcing_the_greedy_tokens_changes_nothing(make_engine, prompt):
    engine = make_engine("int4_kivi", prefix_cache=False)
    free = run(engine, prompt(158))
    assert_same(run(engine, prompt(158), forced=[step.token for step in free]), free)


def test_eos_ends_a_reply_unless_ignored_or_too_early(make_engine, prompt):
    engine = make_engine()
    eos = run(engine, prompt(20))[0].token
    engine.model.eos_ids = [eos]
    [step] = run(engine, prompt(20), ignore_eos=False)
    assert (step.text, step.ending.reason) == ("", "stop")
    assert run(engine, prompt(20))[-1].ending.reason == "length"
    steps = run(engine, prompt(20), ignore_eos=False, min_tokens=6)
    assert len(steps) == 6
    assert eos not in [step.token for step in steps]


def test_an_abort_stops_at_the_next_chunk(make_engine, prompt):
    engine, job, calls = make_engine(chunk=32), Job(prompt(320), 4), []
    engine.model.module.register_forward_hook(lambda *_: calls.append(job.aborted.set()))
    assert list(engine.generate(job)) == []
    assert len(calls) == 1


def test_nan_logits_are_an_error_and_not_a_logprob(make_engine, prompt):
    engine = make_engine()
    engine.model.module.lm_head.weight.data[0] = torch.nan
    with pytest.raises(MeasurementError, match="not finite"):
        run(engine, prompt(4))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_models_run_on_a_packed_cache(make_engine, prompt, dtype):
    engine = make_engine("int4_kivi", dtype=dtype, chunk=100)
    assert len(run(engine, prompt(200))) == 6
    assert (engine.info()["dtype"], engine.bytes_per_token) == (dtype, 160)


def test_a_stock_transformers_cache_serves_without_prefix_reuse(make_engine, prompt):
    ours = make_engine()
    stock = Engine(ours.model, lambda config: transformers.DynamicCache(), ours.settings)
    assert_same(run(stock, prompt(100)), run(ours, prompt(100)))
    assert (stock.bytes_per_token, stock.info()["prefix_caching"]) == (1024, False)


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("mistral", {"sliding_window": 64}, "sliding window"),
        ("deepseek_v3", {}, "latent attention"),
        ("qwen3_next", {}, "linear_attention"),
        ("t5", {}, "not a decoder-only"),
        ("bloom", {}, "cannot serve"),
    ],
)
def test_unsupported_architectures_are_refused(make_engine, tmp_path, kind, fields, reason):
    transformers.AutoConfig.for_model(kind, **fields).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        make_engine(model=str(tmp_path), max_context=512)


def test_a_missing_model_missing_weights_and_too_long_a_context_are_input_errors(
    make_engine, tmp_path
):
    with pytest.raises(InputError, match="Give --model"):
        make_engine(model=str(tmp_path))
    with pytest.raises(InputError, match="--random-weights"):
        make_engine(random_weights=False)
    with pytest.raises(InputError, match="at most 2048"):
        make_engine(max_context=2049)
