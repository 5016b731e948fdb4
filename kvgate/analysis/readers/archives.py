"""Read the members of a zip file within limits, those in Zstandard too."""

import copy
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvgate.analysis.readers.lines import place
from kvgate.core import InputError, one_line
from kvgate.core.files import MIB

MEMBER_LIMIT = 1024 * MIB
UNPACKED_LIMIT = 65536 * MIB
_ZSTANDARD = 93
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _ZSTANDARD)


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = [max(each.file_size, each.compress_size) for each in archive.infolist()]
            if max(sizes, default=0) > MEMBER_LIMIT or sum(sizes) > UNPACKED_LIMIT:
                raise InputError(
                    f"{place(path)}: unpacks to more than the limit of {MEMBER_LIMIT // MIB:,} MiB "
                    f"a member or {UNPACKED_LIMIT // MIB:,} MiB in all. Split the run."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(
            f"{place(path)}: a truncated or damaged zip file ({one_line(str(error), 100)}). "
            "Copy it again once the run has ended."
        ) from None


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Never unpack more than the size that the member declares."""
    member = archive.getinfo(name)
    if member.compress_type not in _METHODS:
        raise zipfile.BadZipFile(f"compression method {member.compress_type}")
    if member.compress_type != _ZSTANDARD:
        with archive.open(member) as file:
            return file.read(member.file_size)
    import pyarrow

    # zipfile knows Zstandard only from Python 3.14, so take the bytes as they are stored.
    stored = copy.copy(member)
    stored.compress_type = zipfile.ZIP_STORED
    stored.file_size = member.compress_size
    del stored.CRC
    packed = pyarrow.BufferReader(archive.read(stored))
    data: bytes = pyarrow.CompressedInputStream(packed, "zstd").read(member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(f"bad CRC for {name}")
    return data
