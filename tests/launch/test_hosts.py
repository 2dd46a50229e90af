"""Host lists, host files, placement and the choice of an address."""

import codecs
import random

import pytest

import roundel
from roundel._launch import hosts
from roundel._launch.options import UsageError
from roundel._rendezvous import addresses, slurm
from tests.support.launcher import wait_until


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "a:2,b:1",
        "a:2, b:1,",
        "a : 2 ; b",
        "a\na\nb",
        "a\nb\na",
        "# the lab\n\na\tslots = 2  max_slots=8 # fast\r\n  b\r\n\r\n",
        "a SLOTS=2\rb max-slots=1",
        "a:2 ifhn=a-ib\nb:1",
        "a 2\nb 1",
        "a\u00a0slots=2\nc slots=0\nb",
        "a:2 b:1",
        "a cpu=2\nb count=1",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_host_file_reads_the_same_however_it_was_written(tmp_path, text, encoding):
    (tmp_path / "hosts").write_bytes(codecs.encode(text, encoding))
    assert list(hosts.from_arguments(None, tmp_path / "hosts").items()) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "shift_jis"])
def test_comments_in_any_language_never_change_how_a_file_is_read(tmp_path, encoding):
    lines = [
        "b\u00a0slots=1",
        "# Büro “gpu”",
        "# 日本語、",
        "# ─── 🚀",
        "#!!! $$$",
        "f: €é.json",
        "",
    ]
    rng = random.Random(encoding)
    for count in [0, 1, 2, 3, 5, 60] * 5:
        data = "\n".join(rng.choices(lines, k=count)).encode(encoding, "ignore")
        (tmp_path / "file").write_bytes(data)
        text = hosts.read_text(tmp_path / "file", "file")
        if encoding == "shift_jis":  # It is not recognised, which harms only the comments.
            assert text.encode("ascii", "ignore") == bytes(byte for byte in data if byte < 128)
        else:
            assert text == data.decode(encoding)


def test_names_may_be_addresses_ranges_or_have_a_user():
    text = "me@10.0.0.1:2,[fd00::1]:3,fd00::2,gpu[08-09,12]:4\nx user=you"
    assert hosts.parse(text, "f") == {
        "me@10.0.0.1": 2, "fd00::1": 3, "fd00::2": 1, "gpu08": 4, "gpu09": 4, "gpu12": 4, "you@x": 1
    }  # fmt: skip


@pytest.mark.parametrize(
    "line",
    [
        "a slots=two",
        "a slots=-1",
        "a:",
        "a:2.5",
        "a:2 slots=3",
        "a slot_count=2",
        "slots=2",
        "a,2",
        "My list of hosts",
        "-oProxyCommand=x:1",
        "a$(x):1",
        "a[3-1]",
        "a[1-2",
        "a[0-99999999999]",
        "a:999999999",
        "x" * 300,
        "[" * 100_000,
        "a" + " " * 100_000 + ":" * 100_000,
        "a\0b",
    ],
    ids=lambda line: ascii(line[:20]),
)
def test_a_bad_line_is_named(line):
    with pytest.raises(UsageError, match=r"^In hosts\.txt, line 3: .{10,200}$"):
        hosts.parse(f"good:1\r\n# fine\r\n{line}\r\n", "hosts.txt")


def test_an_empty_or_endless_file_is_refused():
    with pytest.raises(UsageError, match="no host with a slot"):
        hosts.parse("# nothing\n", "f")
    with pytest.raises(UsageError, match="larger than 4 MB"):
        hosts.from_arguments(None, "/dev/zero")


def test_slurms_lists_expand():
    assert slurm.expand("r[1-2]n[09-10],login") == ["r1n09", "r1n10", "r2n09", "r2n10", "login"]


def test_ranks_fill_one_host_after_another_as_the_engine_counts_them(ranks):
    def work():
        local = roundel.local_rank(), roundel.local_size()
        return roundel.rank(), roundel.size(), *local, roundel.cross_rank(), roundel.cross_size()

    places = hosts.place({"a": 1, "b": 2, "c": 4, "d": 1}, 5)
    assert "".join(place.hostname for place in places) == "abbcc"
    assert ranks("abbcc").run(work) == [place[:6] for place in places]


@pytest.fixture(scope="module")
def two_networks(cluster):
    """Runs a function on node0, which has docker0 beside eth0 and no default route."""
    script = """
        ip link add docker0 type veth peer name container
        ip address add 172.17.0.1/16 dev docker0
        ip link set docker0 up
        ip link set container up
    """
    cluster.hosts[0].run("sh", "-ec", script)
    job = cluster.job([1, 0, 0], init=False)
    wait_until(lambda: "docker0" in job.run(addresses.interfaces)[0])
    return lambda function, *args: job.attempt(function, *args)[0]


def test_the_interface_is_the_one_that_routes_to_the_others_unless_one_is_named(two_networks):
    assert two_networks(addresses.choose, [], "eth0") == "127.0.0.1"
    assert two_networks(addresses.choose, ["node0", "node1"], None) == "10.77.0.1"
    assert two_networks(addresses.choose, ["node1"], "eth7, docker0") == "172.17.0.1"


def test_an_address_that_both_hosts_have_is_no_guide(two_networks):
    peer = addresses.HostInfo("another machine", ["172.17.0.1", "10.77.0.2"])
    assert two_networks(lambda: addresses.HostInfo.own().choose([peer], None, None)) == "10.77.0.1"


@pytest.mark.parametrize(("others", "wanted"), [(["node0"], None), (["node1"], "eth7")])
def test_a_doubtful_interface_is_an_error_that_lists_the_candidates(two_networks, others, wanted):
    error = two_networks(addresses.choose, others, wanted).error
    assert isinstance(error, roundel.StartupError)
    assert "docker0: 172.17.0.1" in str(error) and "eth0: 10.77.0.1" in str(error)
