import json

import pytest

from kvgate.core.errors import InputError
from kvgate.embedded.identities.archive import Origin, load, save

ORIGIN = Origin(backend="mlx", model="m", weights="w", dtype="float32", kv="auto", prompt="p")
PAYLOAD = bytes(range(16)) * 1000


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "cache", ORIGIN, PAYLOAD)
    return tmp_path / "cache"


def edit(path, **changes):
    line, frame = path.read_bytes().split(b"\n", 1)
    path.write_bytes(json.dumps(json.loads(line) | changes).encode() + b"\n" + frame)


def test_a_file_is_compressed_and_loads_back(path):
    assert load(path, ORIGIN) == PAYLOAD
    assert path.stat().st_size < len(PAYLOAD) / 10


@pytest.mark.parametrize("field", Origin.model_fields)
def test_another_origin_is_refused_by_field(path, field):
    with pytest.raises(InputError, match=f"saved with {field}"):
        load(path, ORIGIN.model_copy(update={field: "other"}))


def test_every_truncation_and_every_flipped_byte_is_refused(path):
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(InputError):
                load(path, ORIGIN)


def test_a_later_version_and_a_missing_file_are_refused(path):
    edit(path, version=2)
    with pytest.raises(InputError, match="Upgrade kvgate"):
        load(path, ORIGIN)
    with pytest.raises(InputError, match="cannot be read"):
        load(path.with_name("absent"), ORIGIN)


def test_the_limit_is_on_the_uncompressed_size_whatever_the_manifest_says(path):
    with pytest.raises(InputError, match="over the limit"):
        save(path, ORIGIN, PAYLOAD, limit=1000)
    with pytest.raises(InputError, match="over the limit"):
        load(path, ORIGIN, limit=1000)
    edit(path, size=10)
    with pytest.raises(InputError, match="damaged"):
        load(path, ORIGIN, limit=1000)
