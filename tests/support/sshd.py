"""A real sshd on each test host, and an `ssh` that never touches the user's own files."""

import contextlib
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass

from tests.support.hosts import require
from tests.support.launcher import wait_until

PORT = 2222


@dataclass
class Access:
    flags: list[str]  # For the launcher.
    env: dict[str, str]


@contextlib.contextmanager
def serve(hosts, folder):
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    require(None if sshd and shutil.which("ssh") else "OpenSSH's server and client are needed")
    for name in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    (folder / ".bashrc").write_text("echo Welcome; printf 'no line end'; echo noise >&2\n")
    (folder / "sshd_config").write_text(
        f"Port {PORT}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "StrictModes no\nPidFile none\nUsePAM no\nPasswordAuthentication no\n"
        f"SetEnv HOME={folder}\n"
    )
    (folder / "ssh_config").write_text(
        "Host nickname\n  HostName node1\n"
        f"Host *\n  UserKnownHostsFile {folder}/known_hosts\n  IdentityAgent none\n"
        f"  IdentitiesOnly yes\n  IdentityFile {folder}/no_key\n"
    )
    wrapper = folder / "ssh"
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
    wrapper.chmod(0o755)
    script = f"mount -t tmpfs none /run; mkdir /run/sshd; exec {sshd} -Deq -f {folder}/sshd_config"
    with contextlib.ExitStack() as servers:
        for host in hosts:
            server = servers.enter_context(subprocess.Popen(host.command("sh", "-ec", script)))
            servers.callback(server.kill)
        for host in hosts:
            wait_until(lambda host=host: _listens(host))
        for_mpi = dict.fromkeys(["HYDRA_LAUNCHER_EXEC", "PRTE_MCA_plm_ssh_agent"], str(wrapper))
        flags = ["-p", str(PORT), "-i", str(folder / "user_key")]
        yield Access(flags, {"PATH": f"{folder}:{os.environ['PATH']}"} | for_mpi)


def _listens(host):
    with host.network(), socket.socket() as probe:
        return probe.connect_ex((host.address, PORT)) == 0
