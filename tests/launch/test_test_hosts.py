"""The hosts that other tests stand on are what they claim to be."""

import socket

import pytest
import torch

import roundel
from tests.support.hosts import Cluster


def test_ranks_on_two_hosts_use_the_link_and_notice_when_it_is_cut():
    def work():
        total = roundel.allreduce(torch.full([250_000], roundel.rank() + 1.0), op=roundel.Sum)
        return socket.gethostname(), roundel.local_size(), total.unique().tolist()

    def wait():
        with pytest.raises(roundel.PeerLostError, match="no sign of life"):
            roundel.barrier()

    with Cluster(2, rate="1gbit") as cluster:
        job = cluster.job([2, 1], peer_timeout=2)
        before = cluster.hosts[0].bytes_sent()
        assert job.run(work) == [("node0", 2, [6.0]), ("node0", 2, [6.0]), ("node1", 1, [6.0])]
        assert 10**6 <= cluster.hosts[0].bytes_sent() - before < 2 * 10**6
        cluster.hosts[1].cut()
        job.run(wait)
