"""The tap on a tiny engine in this process, and what the search makes of its errors."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from planted_cache import planted
from transformers import DynamicCache

from kvgate.core import InputError
from kvgate.diagnosis import damage
from kvgate.diagnosis.damage import Pass, Replay
from kvgate.embedded.engine import Engine
from kvgate.embedded.generation import Job
from kvgate.embedded.model import Model
from kvgate.servers.hook import kvgate_tap
from kvgate.servers.tap import Order, ordered

LENGTH = 328
PASSES = [Pass("whole", 320, LENGTH), Pass("chunks", LENGTH, LENGTH, 23), Pass("decode", 1, LENGTH)]
OWN = "planted_cache:planted"


@pytest.fixture
def send(tmp_path, monkeypatch):
    tap = kvgate_tap.Tap(tmp_path)
    monkeypatch.setattr(kvgate_tap, "_tap", lambda: tap)
    for owner, name in ((Engine, "generate"), (Model, "last_logits")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    kvgate_tap.tap_embedded(SimpleNamespace(Engine=Engine, Model=Model))

    def send(engine, tokens, steps, order):
        job = Job(tokens, steps, forced=[7] * steps, logprobs=0, salt=repr(order))
        with ordered(tmp_path, order) as receipt:
            logprobs = [step.logprobs[7] for step in engine.generate(job)]
        return receipt.errors() if order.mode == "replay" else logprobs

    return send


@pytest.fixture
def search(send, make_engine, prompt):
    def replays(engine, donor, passes):
        send(engine, prompt(LENGTH), 1, Order("record"))
        for how in passes:
            order = Order("replay", donor=donor, until=LENGTH, chunk=how.chunk)
            yield send(engine, prompt(how.prefilled), LENGTH - how.prefilled + 1, order)

    def search(kv=OWN, good=None, passes=PASSES, own=None, **fault):
        engine = make_engine(kv)
        engine.new_cache = own or engine.new_cache
        if fault:
            engine.new_cache = lambda config: planted(config, {"layers": [1]} | fault)
        ours = list(replays(engine, None if good else 0, passes))
        expected = (
            replays(make_engine(good), None, passes) if good else map(damage.usual_layer, ours)
        )
        found = [d for each in map(Replay, passes, ours, expected) for d in damage.damages(each)]
        return damage.place(found, passes) if found else None

    return search


@pytest.mark.parametrize(
    ("kind", "tensor", "phase", "position"),
    [
        ("two bits", "keys", "both", 0),
        ("two bits", "values", "prefill", 64),
        ("two bits", "both", "decode", 128),
        ("noise", "values", "prefill", 0),
        ("noise", "keys", "decode", 77),
        ("scale", "keys", "prefill", 100),
        ("shift", "values", "decode", 150),
        ("too long", "both", "decode", 260),
        ("too long", "keys", "both", 90),
    ],
)
def test_a_fault_is_placed(search, kind, tensor, phase, position):
    found = search(kind=kind, tensor=tensor, phase=phase, from_position=position)
    assert (*found[:3], found.first.position) == ([1], tensor, phase, position)
    assert found.needs_chunks == (kind == "scale")


@pytest.mark.parametrize("kv", ["int2_kivi", "fp8", "window", "auto"])
def test_a_healthy_format_has_no_damage_however_lossy(search, kv):
    assert search(kv) is None


class Changed(DynamicCache):
    """Layer 1 reads back other values than it stored."""

    def __init__(self, change, config):
        super().__init__()
        self.change = change

    def update(self, keys, values, layer, *args, **kwargs):
        keys, values = super().update(keys, values, layer)
        return keys, self.change(self, values.clone()) if layer else values


def test_a_layer_that_reads_anothers_cache(search):
    found = search("window", own=partial(Changed, lambda cache, _: cache.layers[0].values))
    assert found[:3] == ([1], "values", "both")


@pytest.mark.parametrize(("tokens", "phase"), [(32, "both"), (1, None)])
def test_damage_to_the_first_tokens_is_not_put_down_to_prefill(search, tokens, phase):
    def change(cache, values):
        values[:, :, :tokens] = 0
        return values

    assert search("window", own=partial(Changed, change))[:3] == ([1], "values", phase)


def test_only_a_good_build_shows_what_every_layer_has(search):
    found = search("int2_kivi", good="int4_kivi")
    assert (sorted(found.layers), *found[1:3], found.first.position) == ([0, 1], "both", "both", 0)


def test_beyond_the_reach_of_decode_alone_nothing_is_guessed(search):
    passes = [PASSES[0], PASSES[1], Pass("decode", 1, LENGTH), Pass("late", 192, LENGTH)]
    found = search(kind="noise", tensor="keys", phase="decode", from_position=9, passes=passes[::3])
    assert (found.phase, found.first) == ("decode", None)


@pytest.mark.parametrize("kv", ["int4_kivi", OWN])
def test_switching_is_the_same_as_the_flag(send, make_engine, prompt, kv):
    def logprobs(engine, *order):
        return pytest.approx(send(engine, prompt(200), 3, Order(*order)), abs=1e-5)

    lossy, skipping = make_engine(kv), make_engine(kv, skip_layers=[0])
    assert logprobs(lossy, "switch").expected == logprobs(make_engine("auto"))
    assert logprobs(lossy, "switch", (0, 1), (0, 1)).expected == logprobs(lossy)
    assert (
        logprobs(lossy, "switch", (1,), (1,)).expected
        == logprobs(skipping)
        != logprobs(lossy).expected
    )
    assert logprobs(lossy, "switch", (1,), ()).expected != logprobs(skipping)
    assert skipping.format_name == kv
    full = make_engine("auto").bytes_per_token
    assert skipping.bytes_per_token == pytest.approx((full + lossy.bytes_per_token) / 2)


def test_a_layer_that_the_model_lacks(make_engine):
    with pytest.raises(InputError, match=r"names layer 2\. This model's are 0 to 1"):
        make_engine("int4_kivi", skip_layers=[2])


def test_states_that_are_not_finite_are_the_worst_damage(tmp_path):
    states = [torch.ones(2, 4, 8)] * 2
    with ordered(tmp_path, Order()) as receipt:
        meter = kvgate_tap._Meter(states, 4, tmp_path / f"{receipt.name}.0.1.json")
    keys, values = meter.feed(4)
    keys[0, 2, 0] = torch.nan
    meter.measure([keys, values])
    assert receipt.errors().by_token.tolist() == [[[0, 0, 1e6, 0], [0] * 4]]
