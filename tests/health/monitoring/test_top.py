"""`roundel top`, on jobs that the tests start."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

import roundel
from roundel._cli.main import main
from roundel._health.monitoring import top_socket
from tests.support.slow_rank import train_wrapped

NOBODY = 65534


def socket_of(pid):
    (name,) = {c.laddr for c in psutil.Process(pid).net_connections("unix") if "-top/" in c.laddr}
    return name


def name_of(job):
    return socket_of(job.workers[0].process.pid).split("/")[2]


def test_it_shows_steps_waits_and_a_stack(ranks, tmp_path, capsys):
    def load_slowly():
        while not (tmp_path / "go").exists():
            time.sleep(0.02)

    def work():
        if roundel.rank() == 2:
            load_slowly()
        roundel.allreduce(torch.ones(1), name="[red]loss\x1b[2J")

    job = ranks("aab")
    job.run(lambda: train_wrapped(7, lambda _: time.sleep(0.002)))
    job.start(work)
    time.sleep(0.2)
    try:
        assert main(["top", "--job", name_of(job), "--json"]) == 0
        (rows,) = json.loads(capsys.readouterr().out).values()
        assert main(["top", "--job", name_of(job), "--stack", "2"]) == 0
        text = capsys.readouterr().out
        assert main(["top", "--job", name_of(job), "--stack", "3"]) == 1
        assert "no rank 3" in capsys.readouterr().err
    finally:
        (tmp_path / "go").touch()
        job.collect()
    found = [(row["host"], row["steps"], row["waits_for"]) for row in rows]
    assert found == [("a", 7, "rank 2"), ("a", 7, "rank 2"), ("b", 7, None)]
    assert all(0 < row["steps_per_second"] < 1 / 0.006 for row in rows)
    assert "waits for rank 2 in allreduce" in text and "runs test_top.py:" in text
    assert "[red]loss" in text and "\x1b" not in text and "in load_slowly" in text


def test_a_job_that_has_ended_is_not_found(ranks, capsys):
    name = name_of(job := ranks(2))
    job.run(roundel.shutdown)
    assert main(["top", "--job", name]) == 1
    assert "no job" in capsys.readouterr().err


@pytest.mark.long
def test_a_frozen_rank_is_shown_by_the_others(fresh_ranks, capsys):
    name = name_of(job := fresh_ranks(3))
    os.kill(job.workers[0].process.pid, signal.SIGSTOP)
    assert main(["top", "--job", name, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)[name]
    assert not rows[0]["answered"] and rows[1]["answered"]


@pytest.mark.long
def test_on_a_terminal_it_refreshes_until_interrupted(ranks):
    command = [sys.executable, "-m", "roundel", "top", "--job", name_of(ranks(2))]
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=terminal) as top:
        os.close(terminal)
        seen = b""
        while seen.count(b"Job ") < 2:
            seen += os.read(screen, 4096)
        top.send_signal(signal.SIGINT)
    os.close(screen)
    assert top.returncode == 0


def test_bad_requests_do_no_harm(ranks):
    address = "\0" + socket_of((job := ranks(1)).workers[0].process.pid)[1:]
    clients = [socket.socket(socket.AF_UNIX) for _ in range(4)]
    for client, request in zip(clients, [b"[" * 999, b"\xff", b"7", b'{"stack": []}'], strict=True):
        client.connect(address)
        client.sendall(request + b"\n")
    for client in clients:
        with client, client.makefile("rb") as reply:
            assert reply.read() == b"roundel top 1\n"
    assert top_socket.ask(name_of(job), [0], {})[0]["answered"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing(ranks):
    address = "\0" + socket_of(ranks(1).workers[0].process.pid)[1:]
    with socket.socket(socket.AF_UNIX) as client:
        os.seteuid(NOBODY)
        try:
            assert top_socket.find_jobs() == {}
            client.connect(address)
        finally:
            os.seteuid(0)
        assert client.recv(99) == b""
