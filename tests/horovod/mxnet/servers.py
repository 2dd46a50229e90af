"""Runs a command beside MXNet's own scheduler and one server, as `servers.py WORKERS COMMAND...`.

They listen on every interface, so all of it runs in a network namespace that has only loopback;
and in a namespace of processes, which the kernel empties when the command ends.
"""

import os
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def main():
    if sys.argv[1] != "--inside":
        os.execvp("unshare", [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    workers, *command = sys.argv[2:]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    cluster = os.environ | {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": "9091",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": workers,
    }
    for role in ("scheduler", "server"):
        subprocess.Popen([sys.executable, "-c", "import mxnet"], env=cluster | {"DMLC_ROLE": role})
    sys.exit(subprocess.run(command, env=cluster | {"DMLC_ROLE": "worker"}).returncode)


if __name__ == "__main__":
    main()
