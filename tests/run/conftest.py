import pytest
from model_configs import GIB, QWEN_4B
from project import scripted

NEEDLE = {"margin": 0.05, "items": 800, "round": 400}
# What the scripted server's 40,000 tokens take in 16 bits, at this model's shape.
POOL = "Available KV cache memory: 5.49 GiB"


@pytest.fixture
def gpu(project, byte_model, tmp_path, monkeypatch):
    """The `gpu` profile's model and memory share, on a GPU of some size."""
    project.model = tmp_path / "bytes"
    project.model.mkdir()
    for file in byte_model.glob("tokenizer*"):
        (project.model / file.name).write_bytes(file.read_bytes())
    monkeypatch.setattr("kvgate.core.hardware.has_gpu", lambda: True)

    def profile(arm=None, reference=None, gib=80, facts=QWEN_4B, needle=None, args=(), **top):
        facts.install(project.model, monkeypatch)
        monkeypatch.setattr("kvgate.core.hardware.gpu_memories", lambda _: (gib * GIB,))
        usual = {"log": POOL, "forces": "processor"}
        arms = {
            "fp8": scripted(**usual | {"drift": 0.05} | (arm or {})),
            "auto": scripted(**usual | (reference or {})),
        }
        server = {"args": ["--gpu-memory-utilization", "0.9", *args], "max_context": 49152}
        server["concurrency"] = 32
        project.profile(server, NEEDLE | (needle or {}), arms=arms, **top)
        return project

    return profile
