"""Lines stay whole and tagged, however they are cut; bars and prompts stay alive."""

import os
import random
import signal
import sys
import time

import pytest

from roundel._launch.options import Options
from roundel._launch.output import Console
from tests.support.launcher import wait_until


def merged(capfd, writes):
    console = Console(Options(), lambda: None)
    for worker in "01":
        console.add(worker, worker)
    for worker, data in writes:
        console.feed(worker, "stdout", data)
    console.close()
    return capfd.readouterr().out


@pytest.mark.parametrize("seed", range(10))
def test_lines_survive_any_cutting_and_interleaving(capfd, seed):
    rng = random.Random(seed)
    lines = {w: ["é" * rng.randrange(20) + "\n" for _ in range(30)] for w in "01"}
    left, writes = {w: "".join(lines[w]).encode() for w in lines}, []
    while any(left.values()):
        worker, size = rng.choice("01"), rng.randrange(1, 50)
        writes.append((worker, left[worker][:size]))
        left[worker] = left[worker][size:]
    shown = merged(capfd, writes).splitlines(keepends=True)
    for worker in lines:
        assert [line[4:] for line in shown if line.startswith(f"[{worker}] ")] == lines[worker]
    assert len(shown) == 60


@pytest.mark.parametrize(
    ("writes", "shown"),
    [
        (["0\r1%", "0\r2%", "0\n"], "\r[0] 1%\r[0] 2%\n"),
        (["01%\r", "02%\r", "0\n"], "[0] 1%\r[0] 2%\r\n"),
        (["0\r1%", "1news\n", "0\r2%\n"], "\r[0] 1%\n[1] news\n\r[0] 2%\n"),
        (["0\r1%", "1news\n", "0\n"], "\r[0] 1%\n[1] news\n"),
        (["0\r\x1b[2Kbar\n"], "\r\x1b[2K[0] bar\n"),
        (["0\x1b[?25l\r\x1b[2Kbar\n\x1b[?25h"], "\x1b[?25l\r\x1b[2K[0] bar\n\x1b[?25h"),
        (["0a\r", "0\nb\r\n"], "[0] a\r\n[0] b\r\n"),
        (["0no end", "1none here"], "[0] no end\n[1] none here"),
    ],
)
def test_a_bar_is_redrawn_behind_its_tag(capfd, writes, shown):
    assert merged(capfd, [(write[0], write[1:].encode()) for write in writes]) == shown


def test_floods_of_one_character_take_no_longer_than_text(capfd):
    writes = [("0", byte * 2**16) for byte in (b"\r", b"x", b"\r") for _ in range(40)]
    assert merged(capfd, writes).count("x") == 40 * 2**16


def test_on_a_terminal_ranks_see_one_and_a_prompt_appears(launch, tmp_path):
    ours, theirs = os.openpty()
    os.mkfifo(tmp_path / "answer")
    ask = "import os; print(os.get_terminal_size(1).columns, end='? '); open('answer').read()"
    job = launch("roundel", "run", "-np", 1, sys.executable, "-c", ask, stdout=os.ttyname(theirs))
    shown = b""
    while not shown.endswith(b"? "):
        shown += os.read(ours, 100)
    assert shown == b"[0] 76? "
    (tmp_path / "answer").write_text("")
    assert job.wait() == 0
    os.close(ours), os.close(theirs)


def test_nothing_is_lost_when_ranks_write_much_and_exit(launch, tmp_path):
    job = launch("roundel", "run", "-np", 3, "--output-filename", "logs", "seq", 100_000)
    expected = [str(n) for n in range(1, 100_001)]
    assert job.succeed() == sorted(f"[{rank}] {n}" for rank in range(3) for n in expected)
    assert (tmp_path / "logs/rank.2/stdout").read_text().split() == expected


@pytest.fixture(params=["pipe", pytest.param("terminal", marks=pytest.mark.long)])
def unread(request, tmp_path):
    """The path of a pipe or a terminal, and the end of it that nobody reads from yet."""
    if request.param == "pipe":
        os.mkfifo(path := tmp_path / "pipe")
        ends = [os.open(path, os.O_RDONLY | os.O_NONBLOCK)]
    else:
        ends = os.openpty()
        path = os.ttyname(ends[1])
    yield path, ends[0]
    for end in ends:
        os.close(end)


@pytest.mark.parametrize("ending", ["signal", pytest.param("failure", marks=pytest.mark.long)])
def test_a_paused_reader_does_not_keep_a_job_from_ending(launch, tmp_path, unread, ending):
    script = """
        trap 'seq 100000; touch saved; exit' TERM
        [ $RANK = 0 ] && { echo $$ > pid; exec sleep 600; }
        yes $(printf %0999d) & touch ready; wait
    """
    flags = ["-np", 2, "--stop-timeout", 2]
    job = launch("roundel", "run", *flags, "sh", "-c", script, stdout=unread[0], stderr=unread[0])
    wait_until(lambda: (tmp_path / "ready").exists() and (tmp_path / "pid").exists())
    time.sleep(0.3)  # For every buffer on the way to fill.
    os.kill(job.pid if ending == "signal" else int((tmp_path / "pid").read_text()), signal.SIGTERM)
    assert job.wait(30) == 128 + signal.SIGTERM
    assert (tmp_path / "saved").exists()


def test_ranks_wait_for_a_paused_reader_and_nothing_is_lost(launch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = "seq -f %0999g 20000; touch done"
    flags = ["-np", 1, "--stop-timeout", 0.01]
    job = launch("roundel", "run", *flags, "sh", "-c", script, stdout=tmp_path / "pipe")
    with open(tmp_path / "pipe") as pipe:
        numbers = [int(pipe.readline()[4:])]
        time.sleep(0.5)
        assert not (tmp_path / "done").exists()
        numbers += (int(line[4:]) for line in pipe)
    assert numbers == list(range(1, 20_001)) and job.wait() == 0


@pytest.mark.long
def test_a_signal_ends_the_wait_for_the_reader_of_a_finished_job(launch, tmp_path, unread):
    words = ["roundel", "run", "-np", 1, "--stop-timeout", 0.1, "sh", "-c", "seq 50000; touch done"]
    job = launch(*words, stdout=unread[0])
    wait_until(lambda: (tmp_path / "done").exists() and not job.tree())
    job.signal(signal.SIGINT)
    assert (job.wait(30), job.stderr) == (130, "roundel: The job was ended by SIGINT.\n")


@pytest.mark.parametrize("full", ["logs", "stdout"])
def test_a_full_disk_gets_one_warning_and_the_job_goes_on(launch, tmp_path, full):
    for rank in range(2 * (full == "logs")):
        (tmp_path / f"logs/rank.{rank}").mkdir(parents=True)
        (tmp_path / f"logs/rank.{rank}/stdout").symlink_to("/dev/full")
    words = ["roundel", "run", "-np", 2, "--output-filename", "logs", "seq", 20_000]
    job = launch(*words, stdout="/dev/full" if full == "stdout" else None)
    assert len(job.succeed()) == 40_000 * (full == "logs")
    (warning,) = job.stderr.splitlines()
    assert warning.startswith(f"roundel: Cannot write to {full}") and "No space left" in warning
