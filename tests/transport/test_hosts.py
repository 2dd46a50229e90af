"""The engine on real hosts: network namespaces, with links that can be slow or cut."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import termios
import time

import psutil
import pytest
import torch

import roundel
from tests.support.hosts import Cluster
from tests.support.launcher import wait_until
from tests.support.ranks import Ended

PAYLOAD = 2**23


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as hosts:
        yield hosts


@pytest.mark.parametrize(
    ("call", "payloads"),
    [
        (roundel.allreduce_, 1),
        (lambda x: roundel.allreduce_(x, compression=roundel.Compression.fp16), 0.5),
        (roundel.reducescatter, 0.4),
        (lambda x: roundel.allgather(x[: len(x) // 5]), 0.6),
        (lambda x: roundel.broadcast_(x, 1), 1),
    ],
    ids=["allreduce", "float16", "reducescatter", "allgather", "broadcast"],
)
def test_no_byte_leaves_a_host_twice(cluster, call, payloads):
    job, before = cluster.job([3, 2]), cluster.hosts[0].bytes_sent()
    job.run(lambda: call(torch.rand(PAYLOAD // 4)).shape)
    assert (cluster.hosts[0].bytes_sent() - before) / PAYLOAD == pytest.approx(payloads, rel=0.08)


def test_8_and_4_bits_save_their_share_of_the_bytes(cluster):
    def step(name):
        weight = torch.nn.Parameter(torch.zeros(PAYLOAD // 4))
        weight.grad = torch.rand_like(weight)
        compression = getattr(roundel.Compression, name)
        optimizer = torch.optim.SGD([weight])
        roundel.DistributedOptimizer(optimizer, compression=compression)
        roundel.barrier()
        before = host.bytes_sent()
        roundel.barrier()
        optimizer.step()
        roundel.barrier()
        return host.bytes_sent() - before

    job, host = cluster.job([2, 1]), cluster.hosts[0]
    exact, eight, four = (job.run(step, name)[0] for name in ("none", "int8", "int4"))
    assert exact / eight > 3.8 and exact / four > 7


def test_ranks_listen_on_the_chosen_interface_only(cluster):
    def work():
        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    assert cluster.job([1, 1]).run(work) == [{host.address} for host in cluster.hosts]


def test_a_host_that_is_cut_off_is_named_from_both_sides():
    def work():
        while True:
            try:
                roundel.allreduce_(torch.ones(100_000), name="gradients")
            except roundel.PeerLostError as error:
                roundel.shutdown()
                return str(error)

    with Cluster(2) as cluster:
        job = cluster.job([2, 2], peer_timeout=2)
        job.start(work)
        time.sleep(0.3)
        cluster.hosts[1].cut()
        messages = job.collect(timeout=30)
    for text, lost in zip(messages, ["2-3 (on node1)"] * 2 + ["0-1 (on node0)"] * 2, strict=True):
        assert f'"gradients" cannot complete: ranks {lost} gave no sign of life' in text


@contextlib.contextmanager
def in_the_middle_of_a_message(on_sigusr1=signal.SIG_DFL):
    """A cluster and its job, whose rank 0 is sending one long message to rank 1."""

    def work():
        signal.signal(signal.SIGUSR1, on_sigusr1)
        try:
            roundel.alltoall(torch.ones(2**23 * (1 - roundel.rank())))
        except roundel.PeerLostError as error:
            roundel.shutdown()
            return str(error)

    with Cluster(2, rate="20mbit") as cluster:
        job = cluster.job([1, 1], peer_timeout=2)
        before = cluster.hosts[0].bytes_sent()
        job.start(work)
        wait_until(lambda: cluster.hosts[0].bytes_sent() > before + 200_000)
        yield cluster, job


def test_a_link_that_is_cut_in_the_middle_of_a_message_is_named():
    with in_the_middle_of_a_message() as (cluster, job):
        cluster.hosts[1].cut()
        for text, lost in zip(job.collect(timeout=20), [1, 0], strict=True):
            assert f"rank {lost} (on node{lost}) gave no sign of life" in text


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_rank_that_dies_in_the_middle_of_a_message_is_named(victim):
    with in_the_middle_of_a_message() as (_, job):
        job.workers[victim].process.kill()
        (text,) = job.collect([1 - victim], timeout=20)
        assert f"rank {victim} (on node{victim})" in text


def test_a_connection_that_closes_in_the_middle_of_a_message_is_named():
    """Both ranks keep their heartbeats, as when a firewall resets one connection."""

    def close_the_busiest_connection(*_):
        def unsent(fd):
            return struct.unpack("i", fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)))

        fds = [c.fd for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"]
        with socket.socket(fileno=os.dup(max(fds, key=unsent))) as connection:
            connection.shutdown(socket.SHUT_RDWR)

    with in_the_middle_of_a_message(close_the_busiest_connection) as (_, job):
        os.kill(job.workers[0].process.pid, signal.SIGUSR1)
        for text in job.collect(timeout=20):
            assert "lost a connection: Gloo" in text


def test_a_rank_may_exit_while_its_data_is_still_on_a_slow_link():
    def work():
        data = roundel.broadcast_(torch.full((500_000,), 7.0 - roundel.rank()), 0)
        if roundel.rank() == 0:
            roundel.shutdown()
            os._exit(0)
        return data.unique().tolist()

    with Cluster(2, rate="20mbit") as cluster:
        assert cluster.job([1, 2]).attempt(work, timeout=30) == [Ended(0), [7], [7]]
