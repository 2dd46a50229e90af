"""Makes and finds the anonymous file that the ranks of a host map.

A memfd has no name in any directory, so nothing is left after `kill -9` and the size of
/dev/shm does not matter. Siblings open it through /proc, while its maker keeps it open.
"""

import os
import secrets
from typing import TypedDict

from roundel import _memfd
from roundel._kernels import native

MAX_RANKS = 1024


class Address(TypedDict):
    path: str
    name: str


def slot_size(ranks: int, wanted: int) -> int:
    """The core needs whole cache lines, and room for the widest element for each rank."""
    return -(-max(wanted, 16 * ranks) // 64) * 64


def create(ranks: int, slot_bytes: int) -> tuple[int, Address]:
    """Make a segment with all its pages reserved, so that a shortage is no SIGBUS later."""
    if ranks > MAX_RANKS:
        raise OSError(f"a host may hold {MAX_RANKS} ranks at most")
    name = f"roundel-{secrets.token_hex(8)}"
    needed = native.core.segment_bytes(ranks, slot_bytes)
    fd = _memfd.create(name)
    try:
        os.posix_fallocate(fd, 0, needed)
    except OSError as error:
        os.close(fd)
        raise OSError(f"cannot reserve {needed:,} bytes: {error.strerror}") from error
    return fd, {"path": f"/proc/{os.getpid()}/fd/{fd}", "name": name}


def attach(
    address: Address, rank: int, ranks: int, slot_bytes: int, crowded: bool
) -> "native.core.Segment":
    # In another PID namespace the same path is some other process's file.
    if not os.readlink(address["path"]).startswith(f"/memfd:{address['name']}"):
        raise OSError("the ranks cannot see each other's processes")
    fd = os.open(address["path"], os.O_RDWR)
    try:
        return native.core.Segment(fd, rank, ranks, slot_bytes, crowded)
    finally:
        os.close(fd)
