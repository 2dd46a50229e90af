"""What a control plane offers. Its users name ranks, and never learn how a message travels."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

Message = dict[str, Any]
"""A JSON object, whose "kind" says what it is."""


class Received(NamedTuple):
    sender: int
    message: Message


class Disconnected(NamedTuple):
    """The rank has died, or has closed its control plane. Then what it sent has come before."""

    rank: int


class Silent(NamedTuple):
    """These ranks have sent no heartbeat for the peer timeout: they are frozen or cut off."""

    ranks: list[int]


class GilHeld(NamedTuple):
    """The rank is alive but cannot answer, because a native call has held its GIL for long.

    Only a few ranks are told this.
    """

    rank: int
    stacks: str


Event = Received | Disconnected | Silent | GilHeld


class ControlPlane(Protocol):
    """Any thread may send or broadcast, and never waits.

    What one rank sends to another arrives once and in order, and so do its broadcasts, but one kind
    may overtake the other. Every rank is told of each rank that is disconnected or silent.
    """

    now: float
    """Seconds on a clock that `events` advances. It stands still while this process is suspended
    or its GIL is held, so that such a pause is never blamed on a peer."""

    @property
    def judge(self) -> int:
        """The rank that gathers what concerns the whole job. Another takes over while it cannot."""

    def send(self, rank: int, message: Message) -> None: ...

    def broadcast(self, message: Message) -> None:
        """Send to every other rank."""

    def deliver(self, rank: int, message: Message) -> None:
        """Send over a connection of its own, and wait until `rank` has the message.

        It is for what very many pairs tell each other once, which would swamp the ranks between.

        Raises:
            OSError: If `rank` cannot be reached.
        """

    def events(self, timeout: float) -> Iterator[Event]:
        """Yield what happens within `timeout`. One thread calls this, several times a second."""

    def interrupt(self) -> None:
        """Make `events` return now."""

    def close(self) -> None:
        """Deliver what has been sent, unless that takes long, and disconnect."""

    def disown(self) -> None:
        """In a forked child, let go of the parent's connections without disturbing them."""
