"""The checks behind `roundel doctor`."""

from collections.abc import Iterator

from roundel._doctor import gpus, host, self_test
from roundel._doctor.findings import Finding

CHECKS = {
    "Versions": host.versions,
    "Settings": host.settings,
    "Processor": host.processor,
    "Shared memory": host.shared_memory,
    "Network": host.network,
    "MPI": host.mpi,
    "GPUs": gpus.numbering,
    "GPU copies": gpus.copies,
    "Self-test": self_test.two_ranks,
}


def examine() -> Iterator[tuple[str, list[Finding]]]:
    """Each topic's findings. A check that breaks is a finding too, and the others still run."""
    for topic, check in CHECKS.items():
        found: list[Finding] = []
        try:
            for finding in check():
                found.append(finding)
        except Exception as error:
            text = f"The check stopped with {type(error).__name__}: {error}"
            found.append(Finding("error", text, "Mend the other findings, and run this again."))
        if found:
            yield topic, found
