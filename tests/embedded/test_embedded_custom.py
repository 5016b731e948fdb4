from pathlib import Path

import pytest

from kvgate.core.errors import InputError
from kvgate.embedded.formats import is_import_path
from kvgate.embedded.generation import Job

ROOT = Path(__file__).parents[2]
FACTORIES = """
from transformers import DynamicCache, StaticCache
from kvgate.embedded.formats.kivi import int4_kivi as stored

def bare(): return DynamicCache()
def positional(model_config, bits=4): return DynamicCache(config=model_config)
def keyword(bits=4, *, config): return DynamicCache(config=config)
def two(first, second): return DynamicCache()
def listed(): return []
def static(config): return StaticCache(config, max_cache_len=2048)
def shared(cache=DynamicCache()): return cache
number = 4

class Raising(DynamicCache):
    def update(self, *args): raise KeyError("scale")

class Strict(DynamicCache):
    def update(self, keys, values, layer_idx): return super().update(keys, values, layer_idx)

class Empty(DynamicCache):
    def update(self, keys, values, *args, **kwargs): return keys, values
"""


@pytest.fixture(autouse=True)
def _modules(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    (tmp_path / "unfinished.py").write_text("def (")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_import_paths_are_told_from_format_names():
    assert all(map(is_import_path, ["a:B", "a.b:C.make"]))
    assert not any(map(is_import_path, ["auto", "a.b", "a:", ":b", "a:b:c", "./a.py:B", "a b:c"]))


def test_the_docs_show_the_example_as_it_is():
    example = (ROOT / "examples/my_cache.py").read_text()
    assert example in (ROOT / "docs/custom-cache.md").read_text()


def test_the_example_is_lossy_small_and_served_in_chunks(make_engine, prompt):
    job = Job(prompt(100), 3, logprobs=0, forced=[7, 8, 9])
    engine = make_engine("my_cache:MyCache", chunk=64)
    *_, exact = make_engine().generate(job)
    for _ in range(2):
        *_, last = engine.generate(job)
        assert 0 < abs(last.logprobs[9] - exact.logprobs[9]) < 0.2
        assert [chunk.tokens for chunk in last.ending.chunks] == [64, 36]
    assert engine.bytes_per_token == 2 * 2 * 2 * (32 + 4)
    assert last.ending.cache_bytes == 102 * engine.bytes_per_token


@pytest.mark.parametrize("name", ["bare", "positional", "keyword", "stored", "DynamicCache"])
def test_each_signature_is_served_under_its_path_without_prefix_reuse(make_engine, name):
    info = make_engine(f"factories:{name}").info()
    assert (info["kv_dtype"], info["prefix_caching"]) == (f"factories:{name}", False)


@pytest.mark.parametrize(
    ("path", "fix"),
    [
        ("nowhere:Cache", "PYTHONPATH"),
        ("unfinished:Cache", "SyntaxError"),
        ("./factories.py:bare", "module:class"),
        ("factories:absent", "no attribute 'absent'"),
        ("factories:number", "class or function"),
        ("factories:two", "config, or nothing"),
        ("factories:listed", "transformers.Cache"),
        ("factories:static", "no empty slots"),
        ("factories:shared", "new one on every call"),
        ("factories:Raising", "KeyError"),
        ("factories:Strict", "forward pass"),
        ("factories:Empty", "no torch tensors"),
    ],
)
def test_a_bad_cache_is_refused_with_the_fix(make_engine, path, fix):
    with pytest.raises(InputError, match=fix):
        make_engine(path)
