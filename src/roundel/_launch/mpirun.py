"""Hands a job to the system's mpirun, since only its children can send data over MPI."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping

from roundel._launch.options import Options, UsageError
from roundel._launch.remote import ssh
from roundel._rendezvous import addresses


def _find() -> str | None:
    """The one beside this Python comes first, since mpi4py will load that one's library."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)


def missing() -> str | None:
    """What keeps this host from running a job over MPI."""
    if importlib.util.find_spec("mpi4py") is None:
        return "mpi4py is not installed"
    return None if _find() else "mpirun is not on the PATH"


def command(
    options: Options, counts: Mapping[str, int], exported: Iterable[str], interface: str | None
) -> tuple[list[str], dict[str, str]]:
    """The words that go before the user's command, and variables for mpirun itself.

    `counts` has the ranks of each host. The `exported` variables appear by name only.
    """
    if problem := missing():
        raise UsageError(f"Cannot run over MPI: {problem}. Leave out --mpi to use Gloo.")
    program = str(_find())
    shown = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    version = shown.stdout + shown.stderr
    slots = ",".join(f"{host}:{count}" for host, count in counts.items())
    remote = next((host for host in counts if not addresses.is_this_host(host)), None)
    login = " ".join(ssh.flags(remote, options)) if remote else None
    words = [program, "-np", str(sum(counts.values()))]
    variables: dict[str, str | None] = {}
    if "Open MPI" in version or "OpenRTE" in version or "Spectrum MPI" in version:
        words += ["--allow-run-as-root", "-H", slots]
        # Open MPI would otherwise tie each rank, and all of its threads, to one core.
        if not any("bind-to" in word for word in options.mpi_args):
            words += ["--bind-to", "none"]
        if not any("map-by" in word for word in options.mpi_args):
            words += ["--map-by", "slot"]
        words += ["--tag-output"] if options.tag and not options.plain_rank_0 else []
        words += [word for name in exported if _is_users(name) for word in ("-x", name)]
        variables |= {"OMPI_MCA_plm_rsh_args": login, "PRTE_MCA_plm_ssh_args": login}
        variables["OMPI_MCA_btl_tcp_if_include"] = interface
    elif "HYDRA" in version or "Intel" in version:
        words += ["-hosts", slots]
        words += ["-prepend-rank"] if options.tag and not options.plain_rank_0 else []
        words += ["-iface", interface.split(",")[0]] if interface else []
        variables["HYDRA_LAUNCHER_EXTRA_ARGS"] = login
    else:
        raise UsageError(
            f"{program} is neither Open MPI's nor MPICH's. Call it yourself, with "
            "ROUNDEL_CONTROLLER=mpi set for the ranks."
        )
    added = {name: text for name, text in variables.items() if text and name not in os.environ}
    return [*words, *options.mpi_args], added


def _is_users(name: str) -> bool:
    return name.isidentifier() and not name.startswith(("OMPI_", "PRTE_", "PMIX_"))
