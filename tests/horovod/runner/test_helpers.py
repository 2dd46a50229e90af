"""The modules of horovod.runner that outside code imports."""

import os

import pytest

import roundel
from horovod.runner.common.util.env import get_env_rank_and_size
from horovod.runner.elastic.discovery import FixedHosts, HostDiscovery, HostDiscoveryScript


@pytest.mark.parametrize(
    "names",
    [
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_rank_and_size_come_from_the_variables(monkeypatch, names):
    assert get_env_rank_and_size() == (0, 1)
    monkeypatch.setenv(names[0], "2")
    with pytest.raises(RuntimeError, match="only half set"):
        get_env_rank_and_size()
    monkeypatch.setenv(names[1], "5")
    assert get_env_rank_and_size() == (2, 5)


def test_they_are_those_that_init_finds(ranks):
    def work():
        before = get_env_rank_and_size()
        roundel.init()
        return before, (roundel.rank(), roundel.size())

    assert ranks(2, init=False).run(work) == [((0, 2),) * 2, ((1, 2),) * 2]


def test_discovery(tmp_path):
    script = tmp_path / "hosts.sh"
    script.write_text("#!/bin/sh\necho a:2\necho b\n")
    os.chmod(script, 0o755)
    assert HostDiscoveryScript(str(script), 4).find_available_hosts_and_slots() == {"a": 2, "b": 4}
    assert HostDiscoveryScript("true", None).find_available_hosts_and_slots() == {}
    with pytest.raises(RuntimeError, match="exited with status 3"):
        HostDiscoveryScript("exit 3", 1).find_available_hosts_and_slots()

    fixed = FixedHosts({"a": 1})
    assert isinstance(fixed, HostDiscovery) and fixed.find_available_hosts_and_slots() == {"a": 1}
    fixed.set({"b": 2})
    assert fixed.find_available_hosts_and_slots() == {"b": 2}
