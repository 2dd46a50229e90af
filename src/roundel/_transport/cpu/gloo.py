"""A link over Gloo that connects a pair of ranks when they first talk.

Each pair is a Gloo group of two, and all share one listening socket and one thread. Gloo's own
`lazy_init` does not serve: a first send blocks until the peer turns to that same pair, which
deadlocks a ring, and it asks the store for addresses when the store may be gone.
"""

import base64
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _descriptors
from roundel._settings import Settings
from roundel._transport.cpu.waiter import Transfer, Waiter
from roundel._transport.tensor_list import as_bytes

_NEVER_SENT = 2**20
_THREAD_END_WAIT = 0.25


class Mail(Protocol):
    """Carries JSON values between the ranks of the link."""

    def deliver(self, topic: str, value: Any, peer: int) -> None: ...

    def take(self, topic: str, peer: int, check: Callable[[], None]) -> Any: ...


class _PairStore(dist.Store):
    """The store through which Gloo tells one peer its address."""

    def __init__(self, mail: Mail, peer: int, check: Callable[[], None]) -> None:
        super().__init__()
        self._mail, self._peer, self._check = mail, peer, check
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._mail.deliver(f"gloo/{key}", base64.b64encode(value).decode(), self._peer)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            if key not in self._values:
                text = self._mail.take(f"gloo/{key}", self._peer, self._check)
                self._values[key] = base64.b64decode(text)


class GlooLink:
    """`rank` and peers are positions in `ranks`, which serves for error messages."""

    def __init__(
        self, rank: int, ranks: Sequence[int], address: str, mail: Mail, settings: Settings
    ) -> None:
        self._rank, self._ranks, self._address, self._mail = rank, ranks, address, mail
        self._gloo: Any = dist.ProcessGroupGloo
        try:
            _descriptors.require(8)
            self._device = self._gloo.create_device(hostname=address, lazy_init=False)
        except (OSError, RuntimeError) as error:
            raise _descriptors.cannot(f"start Gloo on {address}", error) from None
        self._timeout = timedelta(seconds=settings.start_timeout)
        self._waiter = Waiter(settings.peer_timeout)
        self._pairs: dict[int, Any] = {}
        self._lock = threading.Lock()  # Guards all that follows, and additions to `_pairs`.
        # For each peer that is being connected, the transfers that will then begin.
        self._deferred: dict[int, list[tuple[Future[Any], str, Tensor, int]]] = {}
        self._threads = [self._waiter.thread]
        self._failure: str | None = None

    def send(self, tensor: Tensor, peer: int, tag: int) -> list[Transfer]:
        return [self._start("send", as_bytes(tensor), peer, tag)] if tensor.numel() else []

    def receive(self, tensor: Tensor, peer: int, tag: int) -> list[Transfer]:
        return [self._start("recv", as_bytes(tensor), peer, tag)] if tensor.numel() else []

    def _start(self, verb: str, data: Tensor, peer: int, tag: int) -> Transfer:
        if peer not in self._pairs:
            with self._lock:
                self._check()
                if peer not in self._pairs:
                    return Transfer(peer, self._defer(verb, data, peer, tag))
        try:
            work = getattr(self._pairs[peer], verb)([data], int(peer > self._rank), tag)
        except RuntimeError as error:
            raise ConnectionError(f"Gloo: {error}") from None
        return Transfer(peer, work)

    def _defer(self, verb: str, data: Tensor, peer: int, tag: int) -> Future[Any]:
        # Connecting blocks until the peer does so too. With a thread for each, any order works.
        if peer not in self._deferred:
            self._deferred[peer] = []
            thread = threading.Thread(
                target=self._connect, args=[peer], name="roundel-connect", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        begun: Future[Any] = Future()
        self._deferred[peer].append((begun, verb, data, tag))
        return begun

    def _connect(self, peer: int) -> None:
        options = self._gloo._Options()
        options._devices, options._timeout = [self._device], self._timeout
        options._threads = 0  # Only collectives need them.
        store = _PairStore(self._mail, peer, self._check)
        try:
            _descriptors.require(len(self._deferred))
            pair = self._gloo(store, int(self._rank > peer), 2, options)
            with self._lock:
                self._check()
                waiting = self._deferred[peer]
                while waiting:
                    begun, verb, data, tag = waiting[0]
                    begun.set_result(getattr(pair, verb)([data], int(peer > self._rank), tag))
                    del waiting[0]
                self._pairs[peer] = pair
                del self._deferred[peer]
        except Exception as error:
            advice = "Check the firewall, or choose another interface with --network-interface."
            self._fail(
                f"Gloo could not connect to rank {self._ranks[peer]} from {self._address}: "
                f"{error}\n" + (_descriptors.advice() if _descriptors.ran_out(error) else advice)
            )

    def _check(self) -> None:
        if self._failure:
            raise ConnectionError(self._failure)

    def wait(self, transfers: Iterable[Transfer]) -> None:
        if transfers := list(transfers):
            self._check()
            if problem := self._waiter.wait(transfers, self._probe):
                raise ConnectionError(self._failure or f"Gloo: {problem}")

    def _probe(self, peer: int) -> str | None:
        """Why the connection to `peer` has closed, if it has. Gloo tells only when it is used."""
        try:
            if peer in self._pairs:
                self._receive_nothing(peer)
        except RuntimeError as error:
            return str(error)
        return None

    def _receive_nothing(self, peer: int) -> Any:
        nothing = torch.empty(1, device="cpu")
        return self._pairs[peer].recv([nothing], int(peer > self._rank), _NEVER_SENT)

    def _fail(self, reason: str) -> None:
        with self._lock:
            self._failure = self._failure or reason
            while self._deferred:
                for begun, *_ in self._deferred.popitem()[1]:
                    begun.set_exception(ConnectionError(self._failure))
        # Gloo must stop writing to tensors before their owner gets them back. Its own abort()
        # leaves the connections open, but it closes one on which a receive times out.
        for peer in self._pairs:
            with contextlib.suppress(RuntimeError):
                self._receive_nothing(peer).wait(timedelta(milliseconds=1))
        self._waiter.abort(reason)

    def abort(self) -> None:
        self._fail("the wait was aborted")
        deadline = time.monotonic() + _THREAD_END_WAIT
        for thread in self._threads:  # One that returned from PyTorch during the exit would abort.
            thread.join(deadline - time.monotonic())
