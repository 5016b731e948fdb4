"""The hooks, on classes with the signatures of vLLM's. `make test-vllm` runs them in vLLM."""

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvgate.servers.hook import kvgate_vllm_hooks as hooks

FORCED = SimpleNamespace(extra_args={"kvgate_forced": "10,7,8,9"})
PLAIN = SimpleNamespace(extra_args=None)


def old_sampler():
    class Sampler:
        def add_request(self, req_idx, prompt_len, sampling_params):
            pass

        def sample(self, logits, expanded_idx_mapping, idx_mapping_np, pos):
            return logits.argmax(-1), logits

    return SimpleNamespace(Sampler=Sampler), (10,), ()


def new_sampler():
    class CPUSampler:
        def add_request(self, req_idx, sampling_params):
            pass

        def sample(self, logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos):
            return logits.argmax(-1), logits

    return SimpleNamespace(CPUSampler=CPUSampler), (), (None,)


@pytest.mark.parametrize("version", [old_sampler, new_sampler])
def test_v2_forces_one_request_by_its_position_until_its_slot_is_reused(version):
    module, prompt_len, idx_mapping = version()
    hooks.force_in_v2_runner(module)
    (sampler,) = [kind() for kind in vars(module).values()]
    sampler.add_request(3, *prompt_len, PLAIN)
    sampler.add_request(5, *prompt_len, FORCED)

    def step(position):
        slots, positions = np.array([3, 5]), torch.tensor([position] * 2)
        return sampler.sample(torch.eye(12)[:2], None, *idx_mapping, slots, positions)[0].tolist()

    assert [step(position) for position in (4, 9, 10, 11)] == [[0, 1], [0, 7], [0, 8], [0, 9]]
    sampler.add_request(5, *prompt_len, PLAIN)
    assert step(9) == [0, 1]


def test_v1_forces_by_the_count_of_tokens_so_far():
    module = SimpleNamespace(AdapterLogitsProcessor=object, BUILTIN_LOGITS_PROCESSORS=[])
    hooks.force_in_v1_runner(module)
    processor = module.BUILTIN_LOGITS_PROCESSORS[0]()
    assert processor.new_req_logits_processor(PLAIN) is None
    force = processor.new_req_logits_processor(FORCED)
    # Under async scheduling the tokens so far are placeholders.
    assert [int(force([-1] * count, torch.rand(12)).argmax()) for count in range(3)] == [7, 8, 9]


def test_each_dtype_that_a_layer_stores_is_printed_once(capsys, monkeypatch):
    monkeypatch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", OrderedDict())

    class Attention(torch.nn.Module):
        kv_cache_dtype = "fp8"

    class Indexer(torch.nn.Module):
        kv_cache_dtype = "int8"

    hooks.report_layers(None)
    torch.nn.Sequential(Attention(), Indexer(), Attention())
    assert capsys.readouterr().out == "kvgate: an attention layer stores fp8\n"


def test_a_lone_requests_chunks_are_timed_and_printed_once_they_end(capsys, monkeypatch):
    now = [0.0]

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            self.at = now[0]

        def query(self):
            return True

        def elapsed_time(self, end):
            return end.at - self.at

    class Worker:
        rank, device, vllm_config = 0, SimpleNamespace(type="cuda"), None

        def execute_model(self, step):
            now[0] += step.total_num_scheduled_tokens / 2
            return step

    monkeypatch.setattr(torch.cuda, "Event", Event)
    hooks.time_steps(SimpleNamespace(Worker=Worker))
    for tokens in ({"a": 64}, {"a": 1}, {"a": 1}, {"a": 1, "b": 8}, {}):
        step = SimpleNamespace(
            num_scheduled_tokens=tokens, total_num_scheduled_tokens=sum(tokens.values())
        )
        assert Worker().execute_model(step) is step
    assert capsys.readouterr().out.splitlines() == [
        "kvgate: steps are timed on the GPU",
        "kvgate: a step of 64 tokens took 32.0 ms",
        "kvgate: a step of 1 tokens took 0.5 ms",
    ]
