"""Starts the job of an elastic worker, trying again if a peer is lost meanwhile."""

from roundel._errors import PeerLostError, StartupError
from roundel._job.job import Job
from roundel._log import log
from roundel._rendezvous import membership
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings

_MOST_FAILED_STARTS = 5


def enter(settings: Settings) -> Job:
    """Join the next generation that manages to start."""
    if not (own := membership.claim(settings)):
        return Job(Rendezvous(0, 1), settings)
    failures = 0
    while True:
        rendezvous = own.next_generation()
        try:
            job = Job(rendezvous, settings)
        except (PeerLostError, StartupError) as error:
            # A peer that dies at the wrong moment looks like one that cannot be reached.
            failures += isinstance(error, StartupError)
            if failures >= _MOST_FAILED_STARTS:
                raise
            log.info("Trying again: %s", error)
        else:
            own.holds_state |= not rendezvous.continues
            own.silent = job.watchdog.faults.silent
            return job
