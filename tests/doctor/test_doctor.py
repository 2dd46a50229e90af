import json
import sys

import pytest
import torch

from roundel import _doctor
from roundel._cli.main import main
from roundel._gpus import inventory, peers, probe
from roundel._kernels import native
from roundel._transport.cpu import segment


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command on some topics; gives the status and the text."""
    checks = _doctor.CHECKS

    def run(*topics):
        monkeypatch.setattr(_doctor, "CHECKS", {topic: checks[topic] for topic in topics})
        return main(["doctor"]), capsys.readouterr().out

    return run


def test_this_host_passes_and_a_timeline_is_left_alone(capfd, monkeypatch, tmp_path):
    (timeline := tmp_path / "precious.json").write_text("kept")
    monkeypatch.setenv("ROUNDEL_TIMELINE", str(timeline))
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["version"] == 1 and report["ok"]
    facts = {finding["topic"]: finding["facts"] for finding in report["findings"]}
    assert set(facts) >= set(_doctor.CHECKS) - {"GPU copies"}
    assert facts["Versions"]["pytorch"] == torch.__version__
    assert "portable" in facts["Processor"]["vector_instructions"]
    assert [rank["wrong"] for rank in facts["Self-test"]["ranks"]] == [[], []]
    assert all(f["advice"] for f in report["findings"] if f["status"] != "ok")
    assert timeline.read_text() == "kept"


def test_bad_settings_are_findings_and_the_other_checks_go_on(doctor, monkeypatch):
    monkeypatch.setenv("ROUNDEL_DEBUGG", "1")
    monkeypatch.setenv("ROUNDEL_SLOT_BYTES", "lots")
    status, text = doctor("Settings", "Shared memory", "Self-test")
    assert status == 1 and "Did you mean ROUNDEL_DEBUG?" in text and "Mapped" in text
    assert "Two ranks could not run: ROUNDEL_SLOT_BYTES is 'lots'" in text
    assert text.endswith("Found 2 errors and 1 warning.\n")


def test_a_missing_interface_is_an_error_and_its_name_stays_text(doctor, monkeypatch):
    monkeypatch.setenv("ROUNDEL_GLOO_IFACE", "none\x1b[2J")
    status, text = doctor("Network")
    assert status == 1 and r"no network interface none\x1b[2J" in text


def test_a_host_without_shared_memory_or_the_core_gets_advice(doctor, monkeypatch):
    def refuse(*_):
        raise OSError("cannot reserve 5 bytes")

    monkeypatch.setattr(segment, "create", refuse)
    assert "cannot reserve 5 bytes.\n          Free some memory" in doctor("Shared memory")[1]
    monkeypatch.setattr(native, "missing", "it was not built")
    status, text = doctor("Processor", "Shared memory")
    assert status == 0 and text.count("Install a C++ compiler") == 2


def test_a_check_that_breaks_is_an_error(doctor, monkeypatch):
    monkeypatch.setattr(inventory, "inventory", lambda: 1 / 0)
    status, text = doctor("GPUs", "Versions")
    assert status == 1 and "stopped with ZeroDivisionError" in text and "PyTorch" in text


def test_reordered_and_hidden_gpus_are_shown_with_their_ranks_and_uuids(doctor, topology):
    topology.listed.append(inventory.Gpu(None, 3, "Model", "0000:09:00.0", "GPU-u9"))
    status, text = doctor("GPUs")
    assert status == 0
    assert (
        "cuda:0 is Model (GPU 2 in nvidia-smi, 0000:02:00.0, GPU-u2), for local ranks 0, 3" in text
    )
    assert "from nvidia-smi: cuda:0 is its GPU 2, cuda:2 is its GPU 0." in text
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in text and "GPU-u9) is out of reach" in text


def test_every_pair_is_checked_and_a_broken_one_is_an_error(doctor, topology):
    topology.broken = {("cuda:2", "cuda:1")}
    status, text = doctor("GPU copies")
    assert status == 1 and text.count("arrived intact") == 3 + 5
    assert "error   cuda:2 to cuda:1: bytes arrived wrong.\n          Set NCCL_P2P_DISABLE" in text


def test_the_probe_notices_a_lost_write(monkeypatch):
    cpu = torch.device("cpu")
    assert probe.check(cpu, cpu)["problem"] is None
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: target, raising=False)
    assert probe.check(cpu, cpu)["problem"] == "1 of 1 bytes arrived wrong"


def test_the_real_subprocess_reports_success_and_failure(monkeypatch):
    monkeypatch.setattr(peers, "_verdicts", {})
    good, bad = peers.check([("cpu", "cpu"), ("cpu", "meta")]).values()
    assert good == peers.Verdict(None, False) and "Cannot copy out of meta" in bad.problem


MISBEHAVING_PROBE = """
import faulthandler, os, sys, time
for pair in sys.argv[2:]:
    if pair.startswith("hang"):
        faulthandler.dump_traceback_later(0.01, exit=True)
        time.sleep(600)
    if pair.startswith("crash"):
        os._exit(7)
    print('chatter\\nverdict {"problem": null}', flush=True)
"""


def test_a_hang_or_a_crash_condemns_one_pair_and_many_end_the_check(monkeypatch):
    monkeypatch.setattr(peers, "_verdicts", {})
    monkeypatch.setattr(peers, "_PROBE", [sys.executable, "-S", "-c", MISBEHAVING_PROBE])
    pairs = [(name, "x") for name in ("a", "hang", "b", "crash", "c", "crash again", "d")]
    assert [verdict.problem for verdict in peers.check(pairs).values()] == [
        None,
        "the copy did not end within 30 s",
        None,
        "the check ended with 7",
        None,
        "the check ended with 7",
        "not checked, because 3 checks before it hung or crashed",
    ]
