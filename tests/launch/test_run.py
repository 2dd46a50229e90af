"""`roundel run` on one host: what ranks are given, and how a job ends."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from roundel._launch.remote.agent import usable_cores
from tests.support.launcher import is_gone, wait_until

RUN = ("roundel", "run")
PYTHON = (sys.executable, "-S", "-c")
PROGRAM = (sys.executable, "-m", "tests.support.programs")

# Two helpers that ignore SIGTERM, one of them a daemon in a session of its own.
FAMILY = """
(trap '' TERM; exec sleep 600) &
(setsid sh -c 'trap "" TERM; echo ready; exec sleep 600' &)
exec sleep 600
"""


def test_ranks_meet_again_and_again_beside_a_process_group_on_loopback(launch):
    job = launch(*RUN, "-np", 2, *PROGRAM, "beside_a_process_group")
    assert job.succeed() == ["[0] ok 0 2 3 127.0.0.1", "[1] ok 1 2 3 127.0.0.1"]


def test_each_rank_gets_its_place_and_a_share_of_the_cores(launch, tmp_path):
    show = "import json, os; print(json.dumps(dict(os.environ, cwd=os.getcwd())))"
    stale = {"ROUNDEL_RANK": "7", "TORCHELASTIC_RUN_ID": "outer", "HOROVOD_TIMELINE": "old"}
    flags = ["-H", "localhost:2,127.0.0.1:4", "-np", 3, "--timeline-filename", "t", "--tag", "none"]
    job = launch(*RUN, *flags, *PYTHON, show, env=stale)
    seen = sorted(map(json.loads, job.succeed()), key=lambda env: env["RANK"])
    names = "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE HOSTNAME TIMELINE"
    for prefix in ("HOROVOD_", "ROUNDEL_"):
        assert [" ".join(env[prefix + name] for name in names.split()) for env in seen] == [
            "0 3 0 2 0 2 localhost t",
            "1 3 1 2 0 1 localhost t",
            "2 3 0 1 1 2 127.0.0.1 t",
        ]
    for env in seen:
        assert env["OMP_NUM_THREADS"] == str(max(usable_cores() // 3, 1))
        assert env["cwd"] == str(tmp_path) and "TORCHELASTIC_RUN_ID" not in env


def test_the_users_thread_count_and_arguments_are_left_alone(launch):
    words = ["a b", "$(x);'", "--np", "-host", "--", "", "é\udcff"]
    show = "import os, sys; print(os.environ['OMP_NUM_THREADS'], ascii(sys.argv[1:]))"
    job = launch(*RUN, "-np", 1, *PYTHON, show, *words, env={"OMP_NUM_THREADS": "5"})
    assert job.succeed() == [f"[0] 5 {words!a}"]
    assert job.stderr == ""


def test_a_script_needs_no_python_and_rank_0_reads_stdin_and_may_go_untagged(launch, tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(repr(sys.stdin.read()))")
    (tmp_path / "in").write_text("typed")
    job = launch(*RUN, "-np", 2, "--tag", "others", "train.py", stdin=tmp_path / "in")
    assert job.succeed() == ["'typed'", "[1] ''"]


@pytest.mark.parametrize(
    ("name", "text"), [("train", 'echo "$1"'), ("train.py", "import sys; print(sys.argv[1])")]
)
def test_a_script_needs_no_first_line(launch, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(0o755)
    assert launch(*RUN, "-np", 1, f"./{name}", "$(x) ;").succeed() == ["[0] $(x) ;"]


def test_the_first_cause_is_shown_last_though_another_rank_exits_sooner(launch):
    job = launch(*RUN, "-np", 3, *PROGRAM, "fails")
    assert job.wait() == 1
    before, _, last = job.stderr.partition("roundel: The job failed because rank 1 exited")
    assert "PeerLostError" in before and "PeerLostError" not in last
    assert "Traceback" in last and last.endswith("ValueError: the real cause\n")


def test_a_killed_rank_ends_the_job_and_the_store_says_how(launch):
    job = launch(*RUN, "-np", 2, "sh", "-c", '[ $RANK = 1 ] && kill -9 $$; exec "$@"', "sh",
                 *PROGRAM, "plain")  # fmt: skip
    assert job.wait() == 128 + signal.SIGKILL
    assert "rank 1 was killed by SIGKILL" in job.stderr.splitlines()[-1]


def test_a_rank_that_leaves_before_init_is_named_by_the_other(launch):
    job = launch(*RUN, "-np", 2, "sh", "-c", '[ $RANK = 1 ] || exec "$@"', "sh", *PROGRAM, "plain")
    assert job.wait() == 1
    assert job.stderr.endswith("rank 1 exited with status 0 before it.\n")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_ending_the_launcher_ends_the_whole_tree(launch, name):
    job = launch(*RUN, "-np", 2, "--stop-timeout", 0.3, "sh", "-c", FAMILY)
    job.wait_for("ready", 2)
    tree = job.tree()
    assert len(tree) == 7
    os.kill(tree[1], signal.SIGSTOP)
    job.signal(number := signal.Signals[name])
    assert job.wait() == (-number if name == "SIGKILL" else 128 + number)
    wait_until(lambda: all(map(is_gone, tree)), 60 * (name == "SIGKILL"))


def test_helpers_do_not_outlive_a_job_that_succeeds(launch):
    job = launch(*RUN, "-np", 2, "--tag", "none", "sh", "-c", "setsid sleep 600 & echo $!")
    assert all(is_gone(int(pid)) for pid in job.succeed())


def test_ranks_die_with_their_agent(launch):
    job = launch(*RUN, "-np", 2, "sh", "-c", "sleep 600 & echo ready; wait")
    job.wait_for("ready", 2)
    agent, *rest = job.tree()
    os.kill(agent, signal.SIGKILL)
    assert job.wait() == 1
    assert "with ranks 0-1: its agent was killed by SIGKILL" in job.stderr
    wait_until(lambda: all(map(is_gone, rest)))


def test_ranks_may_save_on_a_signal_and_a_second_ctrl_c_does_not_wait(launch):
    script = (
        "trap 'echo warned' USR1; trap 'echo saving' INT; echo ready; while :; do sleep 1; done"
    )
    job = launch(*RUN, "-np", 2, "--stop-timeout", 600, "sh", "-c", script)
    job.wait_for("ready", 2)
    job.signal(signal.SIGUSR1)
    job.wait_for("warned", 2)
    job.signal(signal.SIGINT)
    job.wait_for("saving", 2)
    job.signal(signal.SIGINT)
    assert job.wait(60) == 130


def test_ranks_that_had_to_be_killed_are_named_with_the_flag_that_gives_them_longer(launch):
    script = "[ $RANK = 0 ] || trap '' TERM; echo ready; exec sleep 600"
    job = launch(*RUN, "-np", 3, "--stop-timeout", 1, "sh", "-c", script)
    job.wait_for("ready", 3)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert "Killing ranks 1-2, still running 1 s after SIGTERM" in job.stderr
    assert "--stop-timeout" in job.stderr


def test_ranks_that_exit_on_a_warning_signal_are_not_said_to_have_failed(launch):
    script = "trap 'exit 138' USR1; echo ready; sleep 600 & wait"
    job = launch(*RUN, "-np", 2, "sh", "-c", script)
    job.wait_for("ready", 2)
    job.signal(signal.SIGUSR1)
    assert job.wait() == 138
    assert "The job was ended by SIGUSR1" in job.stderr and "failed" not in job.stderr


@pytest.mark.parametrize(
    "line", ["roundel --help", "roundel run -np 2 true", "horovodrun -np 2 true"]
)
def test_the_launcher_does_not_import_pytorch(line):
    name, *words = line.split()
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name(name), *words]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "roundel._launch.workers" in imports
    assert " torch" not in imports and "numpy" not in imports


def test_ctrl_z_and_fg_reach_the_whole_job(launch, tmp_path):
    script = "setsid sleep 600 & echo ready; exec cat go"
    os.mkfifo(tmp_path / "go")
    job = launch(*RUN, "-np", 1, "sh", "-c", script)
    job.wait_for("ready")
    everyone = [psutil.Process(pid) for pid in (job.pid, *job.tree()[1:])]
    for number, stopped in [(signal.SIGTSTP, 3), (signal.SIGCONT, 0)] * 2:
        job.signal(number)
        wait_until(lambda n=stopped: sum(p.status() == "stopped" for p in everyone) == n)
    (tmp_path / "go").write_text("done\n")
    assert job.succeed() == ["[0] done", "[0] ready"]


def test_a_reader_that_leaves_ends_the_job_quietly(launch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    job = launch(*RUN, "-np", 2, "yes", stdout=tmp_path / "pipe")
    with open(tmp_path / "pipe") as pipe:
        assert pipe.readline().endswith("] y\n")
    assert (job.wait(), job.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-np 2 no-such-program", 127, "could not run no-such-program: No such file"),
        ("-np 2", 2, "Give the command"),
        ("true", 2, "Say how many ranks"),
        ("-np 0 true", 2, "must be a whole number from 1 to 65536, not '0'"),
        ("-np 3 -H localhost:2 true", 2, "3 ranks do not fit in the 2 slots"),
        ("--hostfile absent true", 2, "Cannot read the host file absent"),
        ("-np 1 --network-interface nope0 true", 1, "lo: 127.0.0.1"),
        ("-np 1 --output-filename /dev/null/x true", 2, "Cannot write output"),
        ("-np 2 --min-np 3 true", 2, "rising order"),
    ],
)
def test_a_job_that_cannot_start_says_why(launch, words, status, message):
    job = launch(*RUN, *words.split())
    assert job.wait() == status
    assert message in job.stderr and "Traceback" not in job.stderr


def test_a_bad_setting_is_refused_once(launch):
    job = launch(*RUN, "-np", 4, "true", env={"HOROVOD_FUSION_THRESHOLD": "64MB"})
    assert job.wait() == 2
    assert job.stderr.count("HOROVOD_FUSION_THRESHOLD is '64MB'") == 1
