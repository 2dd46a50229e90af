"""Drives a build of the core with threads for ranks and buffers of exact sizes.

It imports no PyTorch, so it can run with the sanitizers' runtime preloaded.
"""

import ctypes
import importlib.util
import os
import random
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

CODES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", None, "f4", "f8", "c8", "c16"]
OPS = [np.add, np.minimum, np.maximum, np.multiply]


def words(values):
    return np.array(values, np.uint64).tobytes()


def spans(arrays):
    ends = np.cumsum([len(array) for array in arrays])
    return words([(array.ctypes.data, end) for array, end in zip(arrays, ends, strict=True)])


def reduction(code, op, divisor=1, out=None):
    return struct.pack("iiiidd", code, code if out is None else out, op, divisor, 1, 1)


def call(kind, arrays, how=None, root=0):
    ends = np.cumsum([len(array) for array in arrays])
    return struct.pack("ii", kind, root) + (how or reduction(1, 0)) + words(ends)


def one_rank(segment, rank, size, seed):
    choice = random.Random(seed)
    for _ in range(40):
        code = choice.choice([code for code, name in enumerate(CODES) if name])
        dtype = np.dtype(CODES[code])
        op = choice.choice([0, 3] if dtype.kind == "c" else range(4))
        counts = [choice.choice([0, 1, 5, 64, 131, 9001]) for _ in range(size)]
        values = np.random.default_rng(choice.getrandbits(32)).integers(0, 3, (size, sum(counts)))
        values = values.astype(dtype)
        expected, edges = OPS[op].reduce(values, dtype=dtype), np.cumsum(counts)[:-1]
        source = [part.copy() for part in np.split(values[rank], edges)]
        target = [np.empty_like(part) for part in source]

        segment.allreduce(reduction(code, op), spans(source), spans(target))
        assert np.array_equal(np.concatenate(target), expected)

        whole = values[rank].copy()
        at = whole.ctypes.data
        summing = call(0, [whole], reduction(code, op))
        assert segment.agree_and_run(1, rank, summing, at, at) == (size == 1)
        assert segment.agree_and_run(1, 2, summing, at, at)
        assert np.array_equal(whole, expected)

        copies = [part.copy() for part in source]
        sending = call(1, [part.view("u1") for part in copies], root=size - 1)
        assert segment.agree_and_run(1, 2, sending, *[part.ctypes.data for part in copies] * 2)
        assert np.array_equal(np.concatenate(copies), values[-1])

        own, everyone = values[rank].copy(), np.empty_like(values)
        gathering = call(2, [own.view("u1")])
        assert segment.agree_and_run(1, 2, gathering, own.ctypes.data, everyone.ctypes.data)
        assert np.array_equal(everyone, values)

        share = np.empty(counts[rank], dtype)
        segment.reducescatter(reduction(code, op), spans(source), 0, words(counts), spans([share]))
        target = [np.zeros_like(part) for part in source]
        segment.allgather(dtype.itemsize, spans([share]), spans(target), 0, words(counts))
        assert np.array_equal(np.concatenate(target), expected)

        sent, received = values[rank].copy(), np.empty((size, counts[rank]), dtype)
        matrix = words([count * dtype.itemsize for count in counts] * size)
        segment.alltoall(sent.ctypes.data, matrix, received.ctypes.data)
        assert np.array_equal(received, np.split(values, edges, axis=1)[rank])

        for code, out in [(9, 11), (9, 12), (11, 9), (12, 9)]:  # The result overwrites the piece.
            bits = np.arange(sum(counts)) % 61 + np.arange(size)[:, None]
            source, target = bits[rank].astype(CODES[code]), np.empty(sum(counts), CODES[out])
            segment.allreduce(reduction(code, 0, 1, out), spans([source]), spans([target]))
            assert np.array_equal(target, bits.sum(0))

        assert segment.swap(b"x" * rank) == [b"x" * peer for peer in range(size)]


def quantizing(core):
    for bits, block in [(8, 128), (4, 64), (2, 256)]:
        blocks, length = 67, 67 * block
        values = np.resize(np.float32([1, -1, 0]), length)
        values[-1] = np.inf
        left, total = np.empty_like(values), np.empty_like(values)
        packets = np.empty((2, length * bits // 8 + 2 * blocks), np.uint8)
        for packet, before in zip(packets, [0, left.ctypes.data], strict=True):
            addresses = values.ctypes.data, before, left.ctypes.data, packet.ctypes.data
            core.quantize(bits, *addresses, blocks, 1.0)
        core.dequantize(bits, packets.ctypes.data, 2, total.ctypes.data, blocks, False)
        assert np.allclose(total[:-block], 2 * values[:-block]) and np.isnan(total[-block:]).all()
        halves = [np.empty(count, np.float16) for count in (8, 0, length - 5)]
        core.dequantize_into(bits, packets.ctypes.data, 9, spans(halves), 3, length)
        assert (np.concatenate(halves)[3:-block] == values[:-block]).all()


def casts_and_averages(core):
    for length in range(0, 140, 3):
        for code, out in [(9, 11), (11, 9), (12, 9), (9, 12), (8, 8), (2, 2)]:
            sources = [np.full(length, value, CODES[code]) for value in (127, 126, 125)]
            target = np.empty(length, CODES[out])
            addresses = words([source.ctypes.data for source in sources])
            core.reduce(reduction(code, 0, 3, out), addresses, b"", target.ctypes.data, length)
            assert (target == 126).all()
        brain = np.full(length, 0x4000, np.uint16)
        core.reduce(
            reduction(10, 0), words([brain.ctypes.data] * 2), b"", brain.ctypes.data, length
        )
        assert (brain == 0x4080).all()
        for code in (9, 11, 12):
            arrays = [np.full(length, value, CODES[code]) for value in (1, np.inf)]
            assert core.first_non_finite(code, spans(arrays)) == (1 if length else 2)


def refusals(core, segment):
    one = np.ones(1)
    for attempt in [
        lambda: core.reduce(reduction(99, 0), words([1]), b"", 0, 0),
        lambda: core.first_non_finite(99, spans([one])),
        lambda: core.reduce(b"", b"", b"", 0, 0),
        lambda: segment.allreduce(reduction(12, 0), spans([one]), spans([one, one])),
        lambda: segment.allgather(8, b"", spans([one]), 1, words([1] * 5)),
        lambda: segment.agree_and_run(1, 2, call(3, [one]), 8, 8),
        lambda: segment.agree_and_run(1, 2, call(0, [one]), 0, 0),
        lambda: segment.agree_and_run(1, 2, call(0, [one, one]), 8, 8),
        lambda: segment.swap(b"x" * 2**20),
        lambda: segment.agree(1),
        lambda: (segment.abort(), segment.agree(1, 2)),
    ]:
        try:
            attempt()
        except (ValueError, ConnectionError):
            continue
        raise AssertionError("a bad call was accepted")


def heartbeats(core):
    """Peers come, by being added and by connecting, and go, by being removed and by closing."""
    listener, (accepted, announced) = socket.create_server(("127.0.0.1", 0)), os.pipe()
    listener.setblocking(False)
    heartbeat = core.Heartbeat(listener.fileno(), announced, 1, 2**30, 2**30, 0, -1)
    pairs = [socket.socketpair() for _ in range(9)]
    for ours, theirs in pairs:
        heartbeat.add(ours.fileno())
        assert theirs.recv(1) == b"\0"
    with socket.create_connection(listener.getsockname()) as peer:
        assert peer.recv(1) == b"\0"
        heartbeat.remove(*struct.unpack("i", os.read(accepted, 4)))
    for ours, _ in pairs[::2]:
        heartbeat.remove(ours.fileno())
    pairs[1][1].close()
    time.sleep(0.01)
    heartbeat.stop()


def main(path):
    spec = importlib.util.spec_from_file_location("_core", path)
    core = importlib.util.module_from_spec(spec)
    for seed, isa in enumerate(core.isas()):
        assert core.use_isa(isa)
        casts_and_averages(core)
        quantizing(core)
        for size, slot in [(1, 64), (2, 4096), (3, 1024), (5, 65536)]:
            fd = ctypes.CDLL(None).memfd_create(b"exercise", 0)
            os.ftruncate(fd, core.segment_bytes(size, slot))
            segments = [core.Segment(fd, rank, size, slot, True) for rank in range(size)]
            with ThreadPoolExecutor(size) as pool:
                runs = [pool.submit(one_rank, s, r, size, seed) for r, s in enumerate(segments)]
                for run in runs:
                    run.add_done_callback(
                        lambda run, all_=segments: run.exception() and [s.abort() for s in all_]
                    )
            for run in runs:
                run.result()
    refusals(core, segments[0])
    heartbeats(core)
    print("clean")


if __name__ == "__main__":
    main(sys.argv[1])
