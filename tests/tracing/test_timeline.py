"""The timeline, the profiler's ranges and `roundel report`."""

import json
import os
import resource
import signal
import time
from unittest import mock

import pytest
import torch

import roundel
from roundel._cli.main import main
from roundel._tracing import tracer
from tests.support.c10d import default_group
from tests.support.logs import warnings_of

AWKWARD = 'a "quoted"\n[red]name\x1b[2J'


def lopsided_job():
    for _ in range(4):
        time.sleep(0.15 * (roundel.rank() == 1))
        roundel.allreduce(torch.ones(2_000_000), name="large")
        roundel.allgather_async(torch.ones(1), name=AWKWARD).wait()
    roundel.shutdown()


@pytest.mark.parametrize("layout", [3, "aab"])
def test_one_trace_for_all_ranks_and_its_report(ranks, layout, tmp_path, capsys):
    path = tmp_path / "trace.json"
    ranks(layout, timeline=path, timeline_mark_cycles=1).run(lopsided_job)
    events = json.loads(path.read_text())
    assert "start_time_since_epoch_in_micros" in events[0]["args"]
    for name in ("allreduce.large", "NEGOTIATE_ALLREDUCE", "ALLREDUCE", f"allgather.{AWKWARD}"):
        assert sorted(e["pid"] for e in events if e["name"] == name) == sorted([0, 1, 2] * 4)
    assert any(event["name"] == "CYCLE_START" for event in events)

    assert main(["report", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert max(summary["ranks"], key=lambda rank: rank["kept_waiting_ms"])["rank"] == 1
    assert summary["ranks"][0]["exposed_ms"] > summary["ranks"][1]["exposed_ms"]
    large = next(entry for entry in summary["tensors"] if entry["name"] == "allreduce.large")
    assert (large["calls"], large["bytes"]) == (4, 32_000_000)

    assert main(["report", str(path)]) == 0
    text = capsys.readouterr().out
    assert "wait most for rank 1" in text and "[red]name\\x1b" in text and "\x1b" not in text


def test_the_report_counts_steps_and_names_parameters(ranks, tmp_path, capsys):
    def work():
        model = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Linear(500, 1))
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        roundel.start_timeline(tmp_path / "trace.json")
        for _ in range(5):
            model(torch.randn(3, 500)).sum().backward()
            optimizer.step()
        roundel.stop_timeline()

    ranks(2).run(work)
    main(["report", str(tmp_path / "trace.json"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["steps"] == 5
    assert max(summary["tensors"], key=lambda entry: entry["bytes"])["name"] == "0.weight"


def test_the_report_tells_waiting_from_moving_under_ddp(ranks, tmp_path, capsys):
    def work():
        os.environ["ROUNDEL_TIMELINE"] = str(tmp_path / "trace.json")
        with default_group("roundel"):
            layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
            model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
            for _ in range(5):
                time.sleep(0.1 * roundel.rank())
                model(torch.randn(3, 600)).sum().backward()

    ranks(2).run(work)
    main(["report", str(tmp_path / "trace.json"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["steps"] == 5
    assert {"allreduce.DDP bucket 0", "allreduce.DDP bucket 2"} <= {
        entry["name"] for entry in summary["tensors"]
    }
    fast, slow = summary["ranks"]
    assert fast["waiting_ms"] > 300 and fast["waiting_ms"] > slow["waiting_ms"]
    assert slow["moving_ms"] > 0


def test_waiting_ends_when_the_last_rank_arrives(tmp_path, capsys):
    """Rank 1 is 30 ms late for one operation and rank 0 is 4 ms late for the next."""
    events = [{"name": "roundel", "ph": "M", "pid": 0, "args": {"format": 1}}]
    for round_, (starts, end) in enumerate([((0, 30), 35), ((54, 50), 56)]):
        about = {"id": f"0/{round_}/a", "bytes": 4, "transfer_us": 1, "context": {}}
        for rank, start in enumerate(starts):
            span = {"ph": "X", "pid": rank, "ts": start * 1e3, "dur": (end - start) * 1e3}
            events.append(span | {"name": "allreduce.noname", "args": about})
            events.append(span | {"name": "WAIT", "args": {"for": "allreduce.noname"}})
    (tmp_path / "trace.json").write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    main(["report", str(tmp_path / "trace.json"), "--json"])
    found = json.loads(capsys.readouterr().out)["ranks"]
    assert [(rank["waiting_ms"], rank["moving_ms"]) for rank in found] == [(30, 7), (4, 7)]


def test_only_what_lies_between_start_and_stop_is_recorded(ranks, tmp_path):
    def work():
        roundel.barrier(name="before")
        roundel.start_timeline(tmp_path / "trace.json")
        roundel.barrier(name="during")
        roundel.stop_timeline()
        roundel.barrier(name="after")

    ranks(2).run(work)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {e["name"] for e in events if e["name"].startswith("barrier")} == {"barrier.during"}


def test_the_last_operation_of_a_rank_that_ends_it_late_is_recorded(ranks, tmp_path):
    def work():
        executor = roundel.global_process_set._engine.executor

        def run_and_linger(batch, run=executor.run):
            run(batch)
            time.sleep(0.1 * roundel.rank())

        roundel.start_timeline(tmp_path / "trace.json")
        with mock.patch.object(executor, "run", run_and_linger):
            roundel.allreduce(torch.ones(3))
        roundel.stop_timeline()

    ranks(2).run(work)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {e["pid"] for e in events if e["name"] == "ALLREDUCE"} == {0, 1}


def test_the_trace_is_whole_after_every_rank_is_killed(fresh_ranks, tmp_path):
    path = tmp_path / "trace.json"

    def work():
        roundel.allreduce(torch.ones(3), name="last")
        while path.read_text().count('"name": "allreduce.last"') < 2:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    fresh_ranks("ab", timeline=path).attempt(work, timeout=30)
    assert {e["pid"] for e in json.loads(path.read_text()) if e["name"] == "ALLREDUCE"} == {0, 1}
    path.write_bytes(path.read_bytes()[:-20])  # Even a torn last write leaves a report.
    assert main(["report", str(path)]) == 0


@pytest.mark.parametrize("room", [0, 2, 20, 400, 3001])
def test_a_full_disk_gets_one_warning_and_leaves_valid_json(ranks, tmp_path, room):
    path = tmp_path / "trace.json"

    def work():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # It cuts a write short too.
        roundel.start_timeline(path)
        totals = [roundel.allreduce(torch.ones(1), op="sum").item() for _ in range(20)]
        roundel.stop_timeline()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert totals == [2] * 20

    expected = f"The timeline {path} stops here: File too large."
    assert ranks(2).run(warnings_of, work) == [[expected], []]
    assert path.exists() == (room >= len("[\n]\n"))
    assert not path.exists() or bool(json.loads(path.read_text())) == (room >= 400)


def test_a_job_starts_although_the_timeline_has_no_room(ranks):
    assert ranks(2, timeline="/dev/full").run(roundel.size) == [2, 2]


@pytest.mark.parametrize(
    "text", ["", "{}", "[\n[]\n]", "[" * 100_000, '[\n{"args": {"format": 99}}']
)
def test_the_report_refuses_other_files(tmp_path, capsys, text):
    (tmp_path / "other").write_text(text)
    assert main(["report", str(tmp_path / "other")]) == 1
    assert "other" in capsys.readouterr().err


def test_operations_appear_in_the_profiler(ranks):
    def work():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            roundel.allreduce(torch.ones(3), name="loss")
        return {event.name for event in profile.events()}

    assert 'roundel::allreduce "loss"' in ranks(2).run(work)[0]


def test_nvtx_ranges_are_pushed_when_a_tool_is_attached(monkeypatch):
    pushed = []
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "attached")
    monkeypatch.setattr(tracer.torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", pushed.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: None)
    roundel.init()
    try:
        roundel.allreduce(torch.ones(1), name="{loss}")
    finally:
        roundel.shutdown()
    assert 'roundel::allreduce "{loss}"' in pushed
