"""`horovodrun`, its config file, `horovod.run`, and the helpers that outside code imports."""

import os
import re
import subprocess
import sys

import pytest
import torch

import horovod
import roundel
from horovod.runner import _flags
from horovod.runner.common.util import secret, timeout
from horovod.runner.util.threads import in_thread
from roundel._launch import signed
from roundel._launch.options import Elasticity, UsageError
from roundel._rendezvous import stores

CONFIG = """\
controller: gloo
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 10
  hierarchical_allreduce: true
  hierarchical_allgather: no
  torus_allreduce: false
autotune:
  enabled: false
timeline:
  filename: 'trace.json'
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
  shutdown_time_seconds: 240
library_options:
  gloo_timeout_seconds: 60
logging:
  level: INFO
  with_timestamp: true
"""
FLAGS = """
    --gloo --fusion-threshold-mb 32 --cycle-time-ms 10 --hierarchical-allreduce
    --no-hierarchical-allgather --no-torus-allreduce --no-autotune --timeline-filename trace.json
    --timeline-mark-cycles --no-stall-check --stall-check-warning-time-seconds 120
    --stall-check-shutdown-time-seconds 240 --gloo-timeout-seconds 60 --log-level INFO
    --log-with-timestamp
"""


def options(*words):
    return _flags.to_options(_flags.build_parser().parse_args(list(map(str, words))))


def test_flags_and_the_config_file_become_the_same_settings(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(CONFIG.replace("\n", "\r\n"), encoding="utf-8-sig")
    settings = options("--config-file", tmp_path / "c.yaml").resolved_settings()
    assert settings == options(*FLAGS.split()).resolved_settings()
    assert (settings.fusion_threshold, settings.peer_timeout) == (32 * 2**20, 60)
    assert (settings.hierarchical_allreduce, settings.hierarchical_allgather) == (True, False)
    assert (settings.timeline, settings.timeline_mark_cycles) == ("trace.json", True)
    assert settings.stall_check_disable and not settings.log_hide_time
    assert (settings.stall_check_time_seconds, settings.stall_shutdown_time_seconds) == (120, 240)
    assert re.findall(r"(\S+) has no effect", capsys.readouterr().err) == ["--cycle-time-ms"] * 2


def test_flags_win_over_the_file_and_the_file_over_the_environment(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(CONFIG)
    monkeypatch.setenv("ROUNDEL_TIMELINE", "older")
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "7")
    words = ["--stall-check", "--config-file", tmp_path / "c.yaml", "--fusion-threshold-mb=0"]
    settings = options(*words).resolved_settings()
    assert (settings.stall_check_disable, settings.fusion_threshold) == (False, 0)
    assert (settings.timeline, settings.start_timeout) == ("trace.json", 7)


def test_each_flag_without_a_meaning_gets_one_line(capsys):
    words = """
        --cycle-time-ms=0 --cache-capacity=0 --torus-allreduce --autotune --autotune-log-file=x
        --autotune-warmup-samples=1 --autotune-steps-per-sample=1 --autotune-bayes-opt-max-samples=1
        --autotune-gaussian-process-noise=.5 --mpi-threads-disable --num-nccl-streams=2
        --thread-affinity=1,2 --tcp --disable-cache --jsrun --mpi-args=-q
    """.split()  # noqa: SIM905
    assert options(*words).settings == {}
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == [word.partition("=")[0] for word in words]


def test_elastic_and_host_flags_are_read():
    words = "-np 2 --min-num-proc 1 --max-np 4 --host-discovery-script ./d --slots-per-host 2"
    words += " --reset-limit 0 --blacklist-cooldown-range 1 5 --elastic-timeout 9 -p 22"
    words += " --network-interface a --network-interfaces b,c python train.py --max-np 1"
    job = options(*words.split())
    assert job.elasticity == Elasticity(1, 4, "./d", 2, 0, (1, 5))
    assert job.settings == {"elastic_timeout": 9, "gloo_iface": "a,b,c"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  cycle_time_ms: soon", "line 2: params.cycle_time_ms must be a number"),
        ("timeline:\n  mark_cycles: maybe", "line 2: timeline.mark_cycles must be true or false"),
        ("params: 3", "line 1: params must hold lines"),
        ("params:\n\tcycle_time_ms: 1", "line 2: found character.*Indent with spaces"),
        ("controller: gloo\ncontroller: mpi", "line 2: controller was given already, on line 1"),
        ("controller: &a [*a, *a]", "must be a single value"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * 100_000, "longer than"),
        ("a: \0", "special characters"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_config_file_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        options("--config-file", tmp_path / "c.yaml")


def test_a_misspelt_key_is_pointed_out(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("autotune:\nparams:\n  fusion_treshold_mb: 1")
    options("--config-file", tmp_path / "c.yaml")
    assert "Did you mean params.fusion_threshold_mb?" in capsys.readouterr().err


def test_output_is_tagged_and_filed_as_horovods_was(launch, tmp_path):
    script = "echo $HOROVOD_RANK ${RANK-unset} $1; echo oh >&2"
    job = launch("horovodrun", "-np", 11, "--output-file", "logs", "sh", "-c", script, "-", "--log")
    assert job.succeed() == sorted(f"[{rank}]<stdout>:{rank} unset --log" for rank in range(11))
    assert "[10]<stderr>:oh\n" in job.stderr
    assert (tmp_path / "logs/rank.03/stderr").read_text() == "oh\n"


def test_lines_may_start_with_the_time(launch):
    (line,) = launch("horovodrun", "-np", 1, "-prefix-timestamp", "A=x", "printenv", "A").succeed()
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[0\]<stdout>:x", line)


def test_version_and_build(launch):
    assert launch("horovodrun", "-v").succeed() == [horovod.__version__] == ["0.28.1"]
    assert "    [X] PyTorch" in launch("horovodrun", "-cb").succeed()


def test_run_returns_each_ranks_result_however_large():
    offset = torch.arange(2_500_000.0)  # More than the store takes in one value.

    def work(scale, *, name):
        roundel.init()
        return name, roundel.rank(), roundel.allreduce(offset * scale, op=roundel.Sum)

    results = horovod.run(work, (2,), {"name": "x"}, num_proc=2)
    assert [result[:2] for result in results] == [("x", 0), ("x", 1)]
    assert all(torch.equal(result[2], offset * 4) for result in results)
    assert horovod.runner.run is horovod.run


def test_run_raises_with_the_ranks_traceback():
    with (
        pytest.warns(DeprecationWarning, match="num_proc"),
        pytest.raises(RuntimeError, match=r"(?s)rank 0 exited.*Traceback.*ZeroDivisionError"),
    ):
        horovod.run(lambda: 1 / 0, np=1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_proc": 0},
        {"num_proc": 3, "hosts": "localhost:2"},
        {"hosts": "a:1", "hostfile": "f"},
        {"use_gloo": True, "use_mpi": True},
    ],
)
def test_run_refuses_what_is_no_job(wrong):
    with pytest.raises(ValueError, match=r"horovod\.run: "):
        horovod.run(print, **wrong)


def test_only_what_was_signed_for_that_key_is_unpickled():
    store, _ = stores.serve("127.0.0.1")
    for key, key_used in [("good", "secret"), ("foreign", "other"), ("changed", "secret")]:
        signed.put(store, key, signed.dumps(key), key_used)
    store.set("changed/0", store.get("good/0"))
    store.set("moved", store.get("good"))
    store.set("moved/0", store.get("good/0"))
    store.set("junk", "99 é")
    assert signed.get(store, "good", "secret") == "good"
    for key in ("foreign", "changed", "moved", "junk"):
        with pytest.raises(roundel.RoundelError, match="not signed"):
            signed.get(store, key, "secret")


def test_import_is_light_and_tells_of_a_real_horovod(tmp_path):
    (tmp_path / "horovod-0.27.0.dist-info").mkdir()
    (tmp_path / "horovod-0.27.0.dist-info/METADATA").write_text("Name: horovod\nVersion: 0.27.0\n")
    heavy = {"tensorflow", "keras", "jax", "mxnet", "ray", "mpi4py"}
    code = f"import horovod, sys; print(sys.modules.keys() & {heavy})"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "set()\n"
    assert "Horovod 0.27.0 is installed alongside Roundel" in done.stderr


def test_the_helpers_that_outside_code_imports():
    seen = []
    in_thread(seen.append, (1,)).join()
    in_thread(lambda: 1 / 0, silent=True).join()
    assert seen == [1]
    key = secret.make_secret_key()
    assert secret.check_digest(key, b"a", secret.compute_digest(key, b"a"))
    assert not secret.check_digest(key, b"b", secret.compute_digest(key, b"a"))
    timeout.Timeout(600, "").check_time_out_for("nothing")
    with pytest.raises(timeout.TimeoutException, match="No ranks yet"):
        timeout.Timeout(0, "No {activity} yet.").check_time_out_for("ranks")
    with pytest.raises(ImportError):  # Ignite tries this first.
        import horovod.run.runner  # noqa: F401
