"""Starting beside another server, on a worker with the methods of vLLM's."""

import threading
from types import SimpleNamespace

import pytest
import torch

from kvgate.servers.hook.kvgate_vllm_start import share_gpu


@pytest.fixture
def worker(monkeypatch):
    class Worker:
        began = False

        def init_device(self):
            self.began = True

        def compile_or_warm_up_model(self):
            return "compiled"

    def make(turn):
        monkeypatch.setenv("KVGATE_TURN", str(turn))
        share_gpu(SimpleNamespace(Worker=Worker))
        return Worker()

    return make


def test_it_stays_off_the_gpu_until_its_turn(worker, tmp_path):
    second = worker(tmp_path / "turn")
    start = threading.Thread(target=second.init_device, daemon=True)
    start.start()
    start.join(0.2)
    assert not second.began
    (tmp_path / "turn").touch()
    start.join(10)
    assert second.began


def test_while_it_starts_it_sees_only_its_own_memory_go(worker, monkeypatch):
    gpu = SimpleNamespace(own=5, other=0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: gpu.own)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _=None: (80 - gpu.own - gpu.other, 80))
    first = worker("now")
    first.init_device()
    assert torch.cuda.mem_get_info() == (75, 80)
    gpu.own, gpu.other = 20, 30
    assert torch.cuda.mem_get_info() == (60, 80)
    assert first.compile_or_warm_up_model() == "compiled"
    assert torch.cuda.mem_get_info() == (30, 80)
