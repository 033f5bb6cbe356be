"""Writes the archives that the usual tools refuse to write. The tests append a script to this."""

import bz2
import gzip
import lzma
import struct
import subprocess
import tarfile
import zlib
from dataclasses import dataclass

WINDOWS, UNIX = 0, 3
UTF8_FLAG = 1 << 11


@dataclass
class Member:
    name: bytes
    data: bytes = b"x"
    method: int = 0
    packed: bytes | None = None
    system: int = UNIX
    flags: int = 0
    extra: bytes = b""
    hole: int = 0
    """Bytes that follow `data`, and take no room on disk. They are not in the checksum."""
    shares_last: bool = False
    """It points at the bytes of the member before."""


def write_zip(path: str, members: list[Member]) -> None:
    """With no zip64 records: counts, sizes and offsets wrap around."""
    index, offset = [], 0
    with open(path, "wb") as file:
        for m in members:
            packed = m.data if m.packed is None else m.packed
            sizes = [(len(part) + m.hole) % 2**32 for part in (packed, m.data)]
            fields = struct.pack("<HHHHH", 20, m.flags, m.method, 0, 33)
            fields += struct.pack("<IIIHH", zlib.crc32(m.data), *sizes, len(m.name), len(m.extra))
            if not m.shares_last:
                offset = file.tell()
                file.write(b"PK\3\4" + fields + m.name + m.extra + packed)
                if m.hole:
                    file.seek(m.hole, 1)
            place = bytes(10) + struct.pack("<I", offset % 2**32)
            index.append(b"PK\1\2" + bytes([20, m.system]) + fields + place + m.name + m.extra)
        start, count = file.tell() % 2**32, len(members) % 2**16
        size = file.write(b"".join(index))
        file.write(b"PK\5\6" + struct.pack("<4xHHII2x", count, count, size, start))


def deflate(data: bytes) -> bytes:
    return zlib.compress(data, wbits=-15)


def zstd(data: bytes, *options: str) -> bytes:
    return subprocess.run(["zstd", *options], input=data, capture_output=True, check=True).stdout


COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": zstd}
TAR_END = bytes(1024)


def tar_header(name: str, size: int = 0, link: str = "") -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.linkname = size, link
    info.type = tarfile.LNKTYPE if link else tarfile.REGTYPE
    return info.tobuf(tarfile.GNU_FORMAT)


def sparse_header(name: str, size: int) -> bytes:
    """A member in GNU's format that is one hole."""
    header, number = bytearray(tar_header(name)), b"\x80" + size.to_bytes(11)
    header[148:157] = b" " * 8 + b"S"
    header[386:410] = number + b"%011o\0" % 0
    header[483:495] = number
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


def write(path: str, *parts: bytes) -> None:
    with open(path, "wb") as file:
        file.writelines(parts)
