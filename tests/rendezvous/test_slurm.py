"""A real Slurm of two nodes, inside test hosts."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.hosts import Cluster, require
from tests.support.launcher import wait_until
from tests.support.manual import blocks, tutorial_files
from tests.support.rendezvous import PROGRAM, finish, oks, start

pytestmark = pytest.mark.long

CONFIG = """\
ClusterName=test
SlurmctldHost=switch
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    missing = [name for name in ("munged", "slurmctld", "slurmd", "srun") if not shutil.which(name)]
    require(missing and f"{', '.join(missing)} must be installed")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "key").write_bytes(os.urandom(64))
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    with Cluster(2, debian=True) as cluster, contextlib.ExitStack() as daemons:

        def serve(host, *words):
            daemon = subprocess.Popen(host.command(*words), env=os.environ | env)
            daemons.enter_context(daemon)
            daemons.callback(daemon.kill)

        def call(*words):
            return start(cluster.switch.command(*words), **env)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
        serve(cluster.switch, "munged", "--foreground", "--force", *flags)
        wait_until((folder / "munge").exists)
        serve(cluster.switch, "slurmctld", "-D")
        for host in cluster.hosts:
            serve(host, "slurmd", "-D")
        wait_until(lambda: call("sinfo", "-ho", "%D %t").communicate()[0] == "2 idle\n")
        yield call


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-N1 -n2", ["0 2 3 127.0.0.1", "1 2 3 127.0.0.1"]),
        ("-N2 -n3 -m cyclic", ["0 2 7 10.77.0.1", "1 1 7 10.77.0.2", "2 2 7 10.77.0.1"]),
        ("-n2 -m arbitrary -w node1,node0", ["0 1 3 10.77.0.2", "1 1 3 10.77.0.1"]),
        ("-N2 -n2 --mpi=pmi2", ["0 1 3 10.77.0.1", "1 1 3 10.77.0.2"]),
    ],
)
def test_srun(slurm, flags, expected):
    job = slurm("srun", *flags.split(), sys.executable, *PROGRAM, "plain")
    assert oks(job) == [f"{line} False" for line in expected]


def on_a_terminal(slurm, *words):
    spawn = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    return slurm(sys.executable, "-c", spawn, *words)


@pytest.mark.parametrize("shell", ["srun -n2 --mpi=pmi2 --pty", "salloc -n2 srun -n1 --pty"])
def test_in_an_interactive_shell_only_srun_makes_ranks(slurm, tmp_path, shell):
    python = " ".join([sys.executable, *PROGRAM, "plain"])
    typed = f"""
        {python} >> {tmp_path}/alone
        WORLD_SIZE=1 srun --overlap -n2 {python} >> {tmp_path}/together
        sbatch -o {tmp_path}/batch --wrap '{python}; echo done'
    """
    (tmp_path / "typed").write_text(typed)
    # Only task 0 has the terminal, and the others end at once, as a shell without input does.
    bash = ["bash", "--norc", "-ic", f"test -t 0 || exit 0; . {tmp_path}/typed; exit"]
    assert oks(on_a_terminal(slurm, *shell.split(), *bash)) == []
    wait_until(lambda: (batch := tmp_path / "batch").exists() and "done" in batch.read_text())
    assert (tmp_path / "alone").read_text() == "ok 0 1 1 127.0.0.1 False\n"
    assert (tmp_path / "batch").read_text() == "ok 0 1 1 127.0.0.1 False\ndone\n"
    assert sorted((tmp_path / "together").read_text().splitlines()) == [
        f"ok {rank} 2 3 127.0.0.1 False" for rank in range(2)
    ]


def test_a_program_that_srun_gives_a_terminal_is_still_a_rank(slurm):
    job = on_a_terminal(slurm, "srun", "-N1", "-n2", "--pty", sys.executable, *PROGRAM, "plain")
    assert "0 2 3 127.0.0.1 False" in oks(job)


def test_python_in_a_batch_script_is_alone_and_srun_there_is_not(slurm, tmp_path):
    python = " ".join([sys.executable, *PROGRAM, "plain"])
    flags = ["--wait", "-N2", "-n2", "-o", tmp_path / "out"]
    assert oks(slurm("sbatch", *flags, "--wrap", f"{python} && srun {python}")) == []
    assert sorted((tmp_path / "out").read_text().splitlines()) == [
        "ok 0 1 1 127.0.0.1 False",
        "ok 0 1 3 10.77.0.1 False",
        "ok 1 1 3 10.77.0.2 False",
    ]


def test_the_manuals_job_file_saves_on_the_warning_and_goes_on_when_requeued(slurm, tmp_path):
    (job_file,) = blocks("clusters.md", "bash")
    (tmp_path / "job").write_text(re.sub(r"#SBATCH --gpus.*\n", "", job_file))
    script = tutorial_files()[3].replace(
        "        saver.step()\n",
        """        saver.step()
        while (epoch, loader.position) == (2, 5) and not os.path.exists("warned"):
            open("paused", "w").close()
            time.sleep(0.1)
""",
    )
    (tmp_path / "train.py").write_text("import os, time\n" + script)
    path = f"--export=ALL,PATH={os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    flags = ["--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", "-D", tmp_path, "-o", "out"]
    number = finish(slurm("sbatch", path, *flags, tmp_path / "job")).strip()
    wait_until((tmp_path / "paused").exists, 200)
    finish(slurm("scancel", "--signal=USR1", number))  # As --signal does before the time limit.
    (tmp_path / "warned").touch()
    wait_until(lambda: "Restarts=1" in finish(slurm("scontrol", "show", "job", number)))
    assert "loss" not in (tmp_path / "out").read_text()
    wait_until(lambda: "loss" in (tmp_path / "out").read_text(), 200)
    as_if_unbroken = blocks("tutorial.md", "console")[3].partition("[0] ")[2]
    assert as_if_unbroken in (tmp_path / "out").read_text()
