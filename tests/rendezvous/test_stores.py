"""Roundel's store, and PyTorch's behind the same interface."""

import contextlib
import gc
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel
from roundel._rendezvous import stores
from roundel._rendezvous.stores import pytorch

HOST = "127.0.0.1"


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["set", "set_default", "add"]),
            st.text("aé/\n", max_size=2),
            st.integers(-9, 9),
        )
    )
)
@settings(max_examples=30, deadline=None, derandomize=True)
def test_both_stores_behave_as_a_dictionary(requests):
    for store in (stores.serve(HOST)[0].under("x"), pytorch.wrap(dist.HashStore())):
        expected = {}
        for method, key, number in requests:
            assert store.get(key) == expected.get(key)
            if method == "add":
                expected[key] = str(int(expected.get(key, 0)) + number)
                assert store.add(key, number) == int(expected[key])
            else:
                getattr(store, method)(key, str(number))
                expected[key] = str(number) if method == "set" else expected.get(key, str(number))
        assert store.get_many(list(expected)) == list(expected.values())


def test_waiters_are_woken_and_counts_are_atomic():
    store, port = stores.serve(HOST)

    def arrive(_):
        own = stores.connect(HOST, port, 60, "the test")
        if own.add("count", 1) == 9:
            own.set("all", "here")
        return own.get("all", wait=50)

    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(arrive, range(9))) == ["here"] * 9
    assert store.get("absent", wait=0.01) is None


def test_a_request_that_was_interrupted_does_not_answer_the_next():
    store, _ = stores.serve(HOST)
    store.set("key", "value")
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    main = threading.main_thread().ident
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(lambda: (time.sleep(0.05), signal.pthread_kill(main, signal.SIGVTALRM)))
        store.get("absent", wait=0.3)
    signal.signal(signal.SIGVTALRM, before)
    assert store.get("key") == "value"


@pytest.mark.parametrize(
    "text", [b"GET / HTTP/1.1\r\n\r\n", b'[1, "__init__"]\n', b"[1]\n", b"\xff\n"]
)
def test_a_stray_client_is_turned_away_and_harms_nobody(text):
    store, port = stores.serve(HOST)
    store.set("key", "value")
    with socket.create_connection((HOST, port), 60) as stray:
        stray.sendall(text)
        with contextlib.suppress(ConnectionResetError):
            assert stray.recv(1) == b""
    assert store.get("key") == "value"


def test_a_store_that_is_gone_is_an_error():
    store, port = stores.serve(HOST)
    client = stores.connect(HOST, port, 60, "the test")
    client.set("key", "value")
    del store
    gc.collect()
    with (
        pytest.raises(roundel.StartupError, match="The rendezvous store was lost"),
        stores.in_use(),
    ):
        client.get("absent", wait=50)
