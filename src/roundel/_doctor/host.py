"""Checks of the installation and of the host, GPUs aside."""

import dataclasses
import difflib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata, util

import torch
import torch.distributed as dist

from roundel._doctor.findings import Finding
from roundel._errors import StartupError
from roundel._kernels import native
from roundel._rendezvous import addresses
from roundel._settings import Settings
from roundel._transport.cpu import segment
from roundel._version import __version__

_REINSTALL = "Install a C++ compiler, then Roundel again."
_ASK_MPI = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(MPI.Get_library_version())"
)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> Iterator[Finding]:
    has_nccl = dist.is_available() and dist.is_nccl_available()
    facts = {
        "Roundel": __version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "NumPy": _installed("numpy"),
        platform.system(): platform.release(),
    }
    text = ", ".join(f"{name} {version}" for name, version in facts.items() if version)
    yield Finding("ok", text, facts={name.lower(): version for name, version in facts.items()})
    if not (dist.is_available() and dist.is_gloo_available()):
        yield Finding("error", "This PyTorch has no Gloo.", "Install an official build of PyTorch.")
    if version := _installed("horovod"):
        yield Finding(
            "warning",
            f"Horovod {version} is installed too, and both provide the package `horovod`.",
            "Run `pip uninstall horovod roundel`, then install Roundel again.",
        )


def settings() -> Iterator[Finding]:
    known = [f"ROUNDEL_{item.name.upper()}" for item in dataclasses.fields(Settings)]
    for name in sorted(os.environ):
        unknown = name.startswith("ROUNDEL_") and name not in known
        if unknown and (near := difflib.get_close_matches(name, known, 1, 0.85)):
            yield Finding("warning", f"{name} is not a setting.", f"Did you mean {near[0]}?")
    try:
        chosen = dataclasses.asdict(Settings.from_environment())
    except ValueError as error:
        yield Finding("error", str(error), "Correct or unset the variable.")
        return
    changed = {name: value for name, value in chosen.items() if value != getattr(Settings, name)}
    text = ", ".join(f"{name} = {value}" for name, value in changed.items())
    yield Finding("ok", text or "All are at their defaults.", facts=changed)


def _settings() -> Settings:
    try:
        return Settings.from_environment()
    except ValueError:  # Reported by `settings`.
        return Settings()


def processor() -> Iterator[Finding]:
    if native.missing:
        yield Finding("warning", f"Reductions are slow: {native.missing}.", _REINSTALL)
        return
    cores, offered, wanted = len(os.sched_getaffinity(0)), native.core.isas(), _settings().isa
    text = f"{platform.machine()}, {cores} usable cores, vector instructions: {', '.join(offered)}"
    yield Finding("ok", text, facts={"cores": cores, "vector_instructions": offered})
    if wanted not in ("auto", *offered):
        yield Finding("error", f"ROUNDEL_ISA is {wanted}, which it lacks.", "Unset ROUNDEL_ISA.")


def shared_memory() -> Iterator[Finding]:
    slower = "Ranks on this host will use sockets, which is slower"
    if native.missing:
        yield Finding("warning", f"{slower}: there is no native core.", _REINSTALL)
        return
    if not _settings().shared_memory:
        yield Finding("note", f"{slower}: it is switched off.", "Unset ROUNDEL_SHARED_MEMORY.")
        return
    ranks = min(max(len(os.sched_getaffinity(0)), 2), segment.MAX_RANKS)
    slot = segment.slot_size(ranks, _settings().slot_bytes)
    try:
        fd, address = segment.create(ranks, slot)
        try:
            size = os.fstat(fd).st_size
            segment.attach(address, 0, ranks, slot, False)
        finally:
            os.close(fd)
    except OSError as error:
        advice = "Free some memory or lower ROUNDEL_SLOT_BYTES. A sandbox must allow memfd_create."
        yield Finding("warning", f"{slower}: {error}.", advice)
        return
    text = f"Mapped {size / 2**20:.1f} MiB, enough for {ranks} ranks. /dev/shm is not needed."
    yield Finding("ok", text, facts={"bytes": size, "ranks": ranks})


def network() -> Iterator[Finding]:
    found = addresses.interfaces()
    for name, own in found.items():
        yield Finding("ok", f"{name}: {', '.join(own)}", facts={"name": name, "addresses": own})
    outward = [name for name, own in found.items() if not addresses.is_loopback(own[0])]
    if wanted := _settings().gloo_iface:
        try:
            addresses.of_interface(wanted)
        except StartupError as error:
            text = str(error).partition("\n")[0]
            yield Finding(
                "error", text, "Set ROUNDEL_GLOO_IFACE to one of those above, or unset it."
            )
    elif not outward:
        yield Finding("note", "Only loopback is up.", "To use other hosts, bring up an interface.")
    elif len(outward) > 1:
        yield Finding(
            "note",
            "A job on several hosts will use the interface that routes to the others.",
            "If another is faster, name it with --network-interface.",
        )


def mpi() -> Iterator[Finding]:
    if util.find_spec("mpi4py") is None:
        advice = "Only for MPI as the transport: install an MPI library and mpi4py."
        yield Finding("note", "mpi4py is not installed. `roundel run` does not need it.", advice)
        return
    # In a subprocess, since a mismatched MPI library can crash whoever loads it.
    ended = subprocess.run(
        [sys.executable, "-c", _ASK_MPI],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=60,
        check=False,
    )
    if ended.returncode or not ended.stdout.strip():
        errors = [line for line in ended.stderr.splitlines() if "Error: " in line]
        cause = errors[-1] if errors else f"status {ended.returncode}"
        advice = "Install Open MPI or MPICH, or uninstall mpi4py. `roundel run` needs neither."
        yield Finding("warning", f"mpi4py cannot load an MPI library ({cause}).", advice)
        return
    library = " ".join(ended.stdout.strip().splitlines()[0].partition(",")[0].split())
    facts = {"library": library, "mpi4py": _installed("mpi4py")}
    yield Finding("ok", f"{library}, through mpi4py {facts['mpi4py']}", facts=facts)
