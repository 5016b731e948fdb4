import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgate.core.errors import InputError
from kvgate.embedded.footprint import held_bytes
from kvgate.embedded.formats import load_format
from kvgate.embedded.formats.fp8 import Fp8Store
from kvgate.embedded.formats.kivi import KiviStore
from kvgate.embedded.formats.packing import pack, unpack

STORED = ["auto", "fp8", "int8_kivi", "int4_kivi", "int2_kivi", "int2_kivi_per_token"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
widths = st.sampled_from([2, 4, 8])
seeds = st.integers(0, 2**31)


def states(tokens, seed=0, head_size=64):
    return torch.randn(1, 2, tokens, head_size, generator=torch.Generator().manual_seed(seed))


@seeded
@given(widths, st.integers(1, 40), seeds)
def test_packing_round_trips(bits, row_bytes, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, (3, row_bytes * 8 // bits), generator=generator).byte()
    packed = pack(codes, bits)
    assert (packed.dtype, held_bytes(packed)) == (torch.uint8, 3 * row_bytes)
    assert torch.equal(unpack(packed, bits), codes)


@seeded
@given(
    widths,
    st.sampled_from(["tokens", "channels"]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.floats(0, 100),
    st.floats(-50, 50),
    seeds,
)
def test_kivi_error_is_half_a_step_of_its_group(bits, along, dtype, spread, shift, seed):
    original = (states(192, seed) * spread + shift).to(dtype)
    store = KiviStore(bits, along)
    store.append(original)
    restored = store.read()
    assert torch.equal(restored[:, :, 64:], original[:, :, 64:])

    def groups(tensor):
        aged = tensor[:, :, :64].float()
        return (aged.mT if along == "tokens" else aged).reshape(-1, 32)

    exact = groups(original)
    step = (exact.amax(1) - exact.amin(1)) / (2**bits - 1)
    epsilon = torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps
    rounding = 2 * epsilon * exact.abs().amax(1) + 1e-5
    assert ((groups(restored) - exact).abs().amax(1) <= step / 2 + rounding).all()


def test_kivi_keeps_an_outlier_channel_of_keys_and_an_outlier_token_of_values_apart(tiny_config):
    keys, values = states(160), states(160)
    keys[..., 0] += 1000
    values[:, :, 0] += 1000
    cache = load_format("int4_kivi")(tiny_config)
    cache.update(keys, values, 0)
    assert (cache.layers[0].key_store.read() - keys).abs().max() < 0.5
    assert (cache.layers[0].value_store.read() - values).abs().max() < 0.5


def test_keys_grouped_per_token_suffer_from_an_outlier_channel(tiny_config):
    keys = states(160)
    keys[..., 0] += 100

    def error(name):
        cache = load_format(name)(tiny_config)
        cache.update(keys, keys, 0)
        return (cache.layers[0].key_store.read() - keys).abs().mean()

    assert error("int2_kivi_per_token") > 2 * error("int2_kivi")


def test_kivi_refuses_a_head_size_that_splits_a_group():
    with pytest.raises(InputError, match="multiple of 32"):
        KiviStore(4, "channels").append(states(160, head_size=80))


def test_fp8_rounds_to_three_mantissa_bits_and_saturates():
    original = states(50)
    original[0, 0, 0, :2] = torch.tensor([1e6, -1e6])
    store = Fp8Store()
    store.append(original)
    torch.testing.assert_close(store.read(), original.clamp(-448, 448), rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize("tokens", [1, 128, 129, 160, 161, 1000])
@pytest.mark.parametrize("name", STORED)
def test_bytes_equal_the_formula(tiny_config, name, tokens):
    cache = load_format(name)(tiny_config)
    cache.update(states(tokens), states(tokens, 1), 0)
    if "kivi" in name:
        packed = max(0, math.ceil((tokens - 128) / 32)) * 32
        per_channel = packed * (int(name[3]) / 8 + 4 / 32) + (tokens - packed) * 4
    else:
        per_channel = tokens * {"auto": 4, "fp8": 1}[name]
    assert held_bytes(cache) == 2 * 2 * 64 * per_channel
    assert cache.format_name == name


def test_held_bytes_counts_the_whole_storage_behind_views_once():
    whole = torch.zeros(100)
    assert held_bytes({"views": [whole[:1], whole[5:7]]}) == 400


@pytest.mark.parametrize("name", STORED)
@settings(seeded, max_examples=8)
@given(st.lists(st.integers(1, 150), max_size=4), seeds)
def test_appending_in_pieces_and_token_by_token_equals_bulk(tiny_config, name, pieces, seed):
    pieces = [100, *pieces, *[1] * 70]
    original = states(sum(pieces), seed)
    bulk, stepwise = load_format(name)(tiny_config), load_format(name)(tiny_config)
    bulk.update(original, original, 0)
    for piece in original.split(pieces, dim=2):
        stepwise.update(piece, piece, 0)
    assert held_bytes(stepwise) == held_bytes(bulk)
    assert torch.equal(stepwise.layers[0].key_store.read(), bulk.layers[0].key_store.read())
    assert torch.equal(stepwise.layers[0].value_store.read(), bulk.layers[0].value_store.read())


@pytest.mark.parametrize("name", STORED)
@settings(seeded, max_examples=20)
@given(st.integers(32, 400), st.integers(1, 12), st.integers(1, 200))
def test_a_cut_cache_continues_to_the_state_of_a_cold_one(tiny_config, name, held, blocks, more):
    shared = min(blocks, held // 32) * 32
    old = states(held)
    new = torch.cat([old[:, :, :shared], states(more, 1)], dim=2)
    stored, cold = load_format(name)(tiny_config), load_format(name)(tiny_config)
    stored.update(old, old, 0)
    cold.update(new, new, 0)
    before = stored.layers[0].key_store.read()

    cut = stored.reusable(shared, shared + more)
    warm = stored.fork(cut)
    warm.update(new[:, :, cut:], new[:, :, cut:], 0)
    assert held_bytes(warm) == held_bytes(cold)
    assert torch.equal(warm.layers[0].key_store.read(), cold.layers[0].key_store.read())
    assert torch.equal(warm.layers[0].value_store.read(), cold.layers[0].value_store.read())
    assert torch.equal(stored.layers[0].key_store.read(), before)
