"""A process that drives a local Ray cluster, in a network namespace that has only loopback."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.ranks import Ended, Raised, Worker

_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_clusters = []


def _start(folder, nodes):
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):  # `unshare -nm`
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    assert os.readlink("/proc/self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    # Even a look-up of a name is to stay on loopback.
    (resolver := Path(folder, "resolv.conf")).write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    if os.path.exists("/etc/resolv.conf"):
        subprocess.run(["mount", "--bind", resolver, "/etc/resolv.conf"], check=True)
    for name in [name for name in os.environ if name.startswith(("RAY_", "ROUNDEL_", "HOROVOD_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=folder,
        RAY_TMPDIR=folder,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Take loopback, and probe for no other address.
        RAY_memory_monitor_refresh_ms="0",
        RAY_enable_worker_prestart="0",
    )
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The dashboard's process asks for cloud metadata, even without the dashboard and statistics.
    Node.start_api_server = lambda *args, **kwargs: None
    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    head = {"include_dashboard": False, **nodes[0], **common}
    _clusters.append(cluster := Cluster(initialize_head=True, head_node_args=head))
    for node in nodes[1:]:
        cluster.add_node(**node, **common)
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)


@contextlib.contextmanager
def ray_driver(*nodes):
    """Yields `call(function)`, which runs it in the driver. `nodes` give each node's resources."""
    worker = Worker()

    def call(function, *args):
        worker.send(function, args)
        assert worker.connection.poll(280), "the driver did not finish"
        outcome = worker.receive()
        assert not isinstance(outcome, Raised | Ended), getattr(outcome, "trace", outcome)
        return outcome

    # Not tmp_path: Ray's sockets need a short one.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        try:
            call(_start, folder, nodes)
            yield call
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(worker.process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            worker.kill()
