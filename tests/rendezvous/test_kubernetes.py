"""Pods: ranks that are given RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on separate hosts."""

import contextlib
import os
import time
from pathlib import Path

import pytest

import roundel
from tests.support.rendezvous import become, by_hand, lives

TOGETHER = [
    (0, 2, 7, "10.77.0.1", ["10.77.0.1"]),
    (1, 2, 7, "10.77.0.1", []),
    (2, 1, 7, "10.77.0.2", []),
]


def pods(cluster, masters, **more):
    """Ranks 0 and 1 on node0 and rank 2 on node1, each with its own MASTER_ADDR."""
    job = cluster.job([2, 1, 0], init=False)
    everyone = [by_hand(3, master)[rank] | more for rank, master in enumerate(masters)]
    job.run(become, everyone, pass_rank=True)
    return job


@contextlib.contextmanager
def only_master_port(host, address):
    """Packets from `host` to any other port of `address` are lost without a word."""
    host.run("ip", "route", "replace", address, "dev", "lo", "table", 7)
    host.run("ip", "rule", "add", "priority", 1, "to", address, "dport", 29500, "table", "main")
    host.run("ip", "rule", "add", "priority", 2, "to", address, "table", 7)
    try:
        yield
    finally:
        for priority in (1, 2):
            host.run("ip", "rule", "delete", "priority", priority)


@pytest.mark.parametrize("own", ["localhost", "0.0.0.0"])
def test_only_the_master_may_call_itself_localhost(cluster, own):
    assert pods(cluster, [own, own, "node0"]).run(lives) == TOGETHER


def test_ranks_that_all_say_localhost_end_up_on_loopback_only(cluster):
    job = cluster.job([3, 0, 0], init=False)
    job.run(become, by_hand(3, "localhost"), pass_rank=True)
    assert job.run(lives) == [(r, 3, 7, "127.0.0.1", ["127.0.0.1"] * (r == 0)) for r in range(3)]


def test_the_masters_name_may_resolve_late(cluster):
    job = pods(cluster, ["late"] * 3, RES_OPTIONS="timeout:1 attempts:1")
    job.start(lives)
    time.sleep(0.5)
    for host in cluster.hosts[:2]:
        with Path(f"/proc/{host.pid}/root/etc/hosts").open("a") as names:
            names.write("10.77.0.1 late\n")
    assert job.collect() == TOGETHER


def test_a_name_that_never_resolves_is_named_and_so_is_the_rank_that_stays_away(cluster):
    job = pods(cluster, ["localhost", "localhost", "never"], ROUNDEL_START_TIMEOUT="1")
    *near, far = (str(outcome.error) for outcome in job.attempt(roundel.init))
    assert "Cannot resolve never, the host of rank 0, on node1" in far
    assert all("rank 2 did not reach init()" in text and "29500" in text for text in near)


def test_a_service_that_passes_on_only_master_port_is_enough(cluster):
    master, worker, _ = cluster.hosts
    # Like the address of a Service, this one is a second way to the master.
    master.run("ip", "address", "add", "10.77.0.99/24", "dev", "eth0")
    try:
        with only_master_port(worker, "10.77.0.99"):
            job = pods(cluster, ["localhost", "localhost", "10.77.0.99"], ROUNDEL_GLOO_IFACE="eth0")
            assert job.run(lives) == TOGETHER
    finally:
        master.run("ip", "address", "delete", "10.77.0.99/24", "dev", "eth0")


@pytest.mark.long
def test_if_no_other_port_is_open_the_error_says_which_are_needed(cluster):
    def work():
        if os.environ["RANK"] == "2":
            os.environ["ROUNDEL_START_TIMEOUT"] = "0.5"
        roundel.init()

    with only_master_port(cluster.hosts[1], "10.77.0.1"):
        job = pods(cluster, ["10.77.0.1"] * 3)
        job.start(work)
        (outcome,) = job.collect([2])
    assert isinstance(outcome.error, roundel.StartupError)
    assert "32768 to 60999" in str(outcome.error)
