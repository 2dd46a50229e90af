"""A worker's side of an elastic job: asking the launcher for a place in the next generation.

Each `init()` is a call. The launcher answers when every living worker of the last generation has
called, and that makes a new one. A worker's number is the rank in its environment.
"""

import importlib
import json
import os
from typing import TypedDict

from roundel._rendezvous import addresses, launchers, stores
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings

PREFIX = "roundel/elastic"
CALLS = "calls"  # Counts all calls, so that the launcher has one key to watch.
ADDED, REMOVED = 2, 1  # What a generation's notice says. The larger wins.


class Call(TypedDict):
    pid: int
    holds_state: bool
    silent: list[int]  # Ranks of the last generation that froze or were cut off.


class Place(TypedDict):
    generation: int
    rank: int
    size: int
    slot: int


def call_key(worker: object, number: int) -> str:
    return f"call/{worker}/{number}"


def answer_key(worker: object, number: int) -> str:
    """Holds a `Place`, or null to dismiss the worker."""
    return f"answer/{worker}/{number}"


def notice_key(generation: int) -> str:
    return f"{generation}/notice"


def endings_prefix(generation: int) -> str:
    return f"{generation}/ended"


class Membership:
    def __init__(self, worker: int, host: str, port: int, settings: Settings) -> None:
        self.holds_state = False
        """True once the first generation has started with this worker, or it has been synced."""
        self._founder = False  # It had a place in the first generation, so its values may serve.
        self._worker = worker
        store = stores.connect(host, port, settings.start_timeout, "the launcher")
        self._store = store.under(PREFIX)
        self._address = addresses.towards(host, settings.gloo_iface)
        self._calls = self._generation = 0
        self.silent: list[int] = []

    def next_generation(self) -> Rendezvous:
        """Wait until the launcher gives this worker a place."""
        self._calls += 1
        call = Call(
            pid=os.getpid(), holds_state=self.holds_state or self._founder, silent=self.silent
        )
        answer = answer_key(self._worker, self._calls)
        with stores.in_use("The launcher"):
            self._store.set(call_key(self._worker, self._calls), json.dumps(call))
            self._store.add(CALLS, 1)
            while not (text := self._store.get(answer, wait=1)):
                pass  # The launcher keeps the time limit.
        place: Place | None = json.loads(text)
        if place is None:
            raise SystemExit(0)
        self._generation, self.silent = place["generation"], []
        self._founder |= self._generation == 1
        return Rendezvous(
            place["rank"],
            place["size"],
            self._store.under(self._generation),
            self._address,
            self._store.under(endings_prefix(self._generation)),
            slot=place["slot"],
            continues=self._generation > 1,
        )

    def notice(self) -> int:
        """ADDED or REMOVED if the launcher wants a new generation, else 0."""
        with stores.in_use("The launcher"):
            return self._store.add(notice_key(self._generation), 0)


_own: dict[int, Membership] = {}  # By pid.


def current() -> Membership | None:
    """This process's, if it is a worker of an elastic job."""
    return _own.get(os.getpid())


def awaits_state() -> bool:
    """Whether this worker has joined late, so that its peers are not making the calls it makes."""
    return (own := current()) is not None and not own.holds_state


def claim(settings: Settings) -> Membership | None:
    """As `current`, but the first call makes it. None if no launcher started this process."""
    if not (own := current()):
        launch = launchers.claim(settings)
        if launch is None or launch.store is None:
            return None
        own = _own[os.getpid()] = Membership(launch.rank, *launch.store, settings)
        # The first optimizer imports this. Better now than while the others wait.
        importlib.import_module("torch._dynamo")
    return own
