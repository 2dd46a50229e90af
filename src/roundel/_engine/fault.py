"""Why a group can go no further. Ranks tell each other, so that all give the first cause."""

from typing import NamedTuple

from roundel._errors import (
    DeadlockError,
    NotInitializedError,
    PeerLostError,
    RoundelError,
    StartupError,
)

_ERRORS: dict[str, type[RoundelError]] = {
    "lost": PeerLostError,
    "deadlock": DeadlockError,
    "startup": StartupError,
    "broken": RoundelError,
    "closed": NotInitializedError,
}


class Fault(NamedTuple):
    kind: str  # A key of _ERRORS.
    text: str

    def error(self, label: str) -> RoundelError:
        return _ERRORS[self.kind](f"{label} cannot complete: {self.text}")


class Failure(ConnectionError):
    """A transport's error whose fault is known, unless a lost peer turns out to be the cause."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.text)
        self.fault = fault


def peers_lost(what_happened: str) -> Fault:
    return Fault("lost", f"{what_happened}.\nThat rank's own output has the cause.")


def peers_left(who: str) -> Fault:
    return Fault(
        "lost",
        f"{who} shut down without making this call.\n"
        "Every rank must make the same calls. If ranks have different numbers of batches, "
        "call join() after the loop.",
    )
