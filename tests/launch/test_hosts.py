"""Host lists, host files, placement and the choice of an address."""

import codecs
import random

import pytest

import roundel
from roundel._launch import hosts
from roundel._launch.options import UsageError
from roundel._rendezvous import addresses, slurm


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


@pytest.fixture
def network(monkeypatch):
    interfaces = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "ib0": ["10.1.0.5"]}
    names = {"me": ["127.0.1.1"], "peer": ["10.1.0.6"]}
    routes = {"127.0.1.1": "127.0.0.1", "10.1.0.6": "10.1.0.5"}
    monkeypatch.setattr(addresses, "interfaces", lambda: interfaces)
    monkeypatch.setattr(addresses, "resolve", lambda name: names.get(name, []))
    monkeypatch.setattr(addresses, "route_to", routes.get)
    monkeypatch.setattr(addresses, "_default_interface", lambda: None)


def test_the_interface_is_the_one_that_routes_to_the_others_unless_one_is_named(network):
    assert addresses.choose([], None) == addresses.choose([], "ib0") == "127.0.0.1"
    assert addresses.choose(["me", "unknown", "peer"], None) == "10.1.0.5"
    assert addresses.choose(["peer"], "eth7, docker0") == "172.17.0.1"


@pytest.mark.parametrize(("others", "wanted"), [(["me"], None), (["peer"], "eth7")])
def test_a_doubtful_interface_is_an_error_that_lists_the_candidates(network, others, wanted):
    with pytest.raises(roundel.StartupError, match=r"docker0: 172.17.0.1\n  ib0: 10.1.0.5"):
        addresses.choose(others, wanted)
