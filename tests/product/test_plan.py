"""`roundel plan`."""

import json
from pathlib import Path

import pytest

from roundel._bench import traffic
from roundel._cli.main import main
from roundel._kernels.quantize import FORMATS

JOB = {"model-size": "25M", "step-time": "1s", "hosts": 2, "ranks-per-host": 4, "link": 1}


def plan(capsys, *flags, **changes):
    options = JOB | {name.replace("_", "-"): value for name, value in changes.items()}
    assert (
        main(["plan", "--json", *flags, *(f"--{name}={value}" for name, value in options.items())])
        == 0
    )
    return {row["strategy"]: row for row in json.loads(capsys.readouterr().out)}


def test_bytes_that_leave_each_host(capsys):
    megabytes = [row["bytes_per_host"] / 1e6 for row in plan(capsys).values()]
    packets = [form.nbytes(128 * 25) / 128 for form in FORMATS.values()]
    assert megabytes == [175, 87.5, 100, 50, *packets]


def test_gpu_bytes_are_those_that_the_real_route_sends(capsys):
    elements = 2**20
    rows = plan(capsys, "--gpus", model_size=elements, hosts=4, ranks_per_host=8)
    counted = traffic.bytes_leaving(32, "compressed float32 allreduce", elements)
    assert rows["auto, float16"]["bytes_per_host"] == pytest.approx(counted, rel=0.01)


def test_nccl_takes_a_ring_for_bandwidth_and_a_tree_for_latency(capsys):
    def payloads(**changes):
        rows = plan(capsys, "--gpus", ranks_per_host=8, **changes)
        return rows["auto or nccl, float32"]["bytes_per_host"] / 100e6

    assert payloads(hosts=4, link=1) == pytest.approx(2 * 31 / 32)
    assert payloads(hosts=128, link=400) == 2


def test_a_slow_link_sets_the_step_and_one_rank_loses_nothing(capsys):
    slow = plan(capsys, link="10mbit")["hierarchical, float32"]
    assert slow["step_seconds"] == pytest.approx(100e6 * 8 / 10e6, rel=0.06)
    assert {row["efficiency"] for row in plan(capsys, hosts=1, ranks_per_host=1).values()} == {1}


def test_predictions_are_near_the_recorded_measurements(capsys):
    record = json.loads((Path(__file__).parents[2] / "docs/scaling.json").read_text())
    assert len(record) >= 4
    for layout, run in record.items():
        hosts, ranks = layout.split("x")
        rows = plan(
            capsys, model_size="25.56M", step_time=run["step"], hosts=hosts, ranks_per_host=ranks
        )
        for name, measured in run["efficiency"].items():
            assert rows[name]["efficiency"] == pytest.approx(measured, rel=0.15), (layout, name)


def test_amounts_as_people_write_them(capsys):
    assert plan(capsys, model_size="100 MB", step_time="1000ms", link="1 Gbit/s") == plan(capsys)


@pytest.mark.parametrize(
    "bad", [{"hosts": 0}, {"link": "nan"}, {"step_time": "-1"}, {"model_size": "big"}]
)
def test_bad_amounts_are_refused(capsys, bad):
    with pytest.raises(SystemExit):
        plan(capsys, **bad)
    assert next(iter(bad)).replace("_", "-") in capsys.readouterr().err.splitlines()[-1]
