"""What ranks run under the launchers: `python -m tests.support.programs NAME`."""

import atexit
import os
import socket
import sys
import time

import psutil
import torch
import torch.distributed as dist

import roundel
from roundel._job import lifecycle
from roundel._rendezvous import bootstrap
from tests.support.collectives import DTYPES, assert_same, meaningful, reduced, sample


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


def bits():
    """One bit for each rank that took part."""
    return int(roundel.allreduce(torch.tensor(1 << roundel.rank()), op=roundel.Sum))


def listening():
    found = psutil.Process().net_connections("tcp")
    return sorted({each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN})


def three_lives():
    """What a rank knows of its job, which must be the same at every init()."""
    seen = []
    for _ in range(3):
        roundel.init()
        address = lifecycle.current_job("test").rendezvous.address
        seen.append((roundel.rank(), roundel.local_size(), bits(), address))
        roundel.shutdown()
    assert len(set(seen)) == 1, seen
    return seen[0]


def plain():
    inherited = listening()  # MPICH leaves a socket of its own open.
    place = three_lives()
    say("ok", *place, "mpi4py" in sys.modules)
    assert "mpi4py" in sys.modules or set(listening()) <= {place[3], *inherited}


def beside_a_process_group():
    """With the user's group made first on one run, and last on the other."""
    first = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "1"
    if not first:
        roundel.init()
        dist.init_process_group("gloo")
    else:  # env:// would read the addresses that Gloo left in the store before the restart.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            "gloo", store=dist.PrefixStore("2", store), rank=rank, world_size=size
        )
    roundel.init()
    theirs = torch.tensor(1 << dist.get_rank())
    dist.all_reduce(theirs)
    assert theirs == bits()
    dist.destroy_process_group()
    roundel.shutdown()
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "1" and not first:
        os._exit(int(os.environ["RANK"]))
    say("ok", *three_lives())


def process_groups():
    """Each way to name the store of a process group. The arguments are ports that are free."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    master, ports = os.environ["MASTER_ADDR"], iter(sys.argv[2:])

    def form(backend, **how):
        dist.init_process_group(backend, **how)
        dist.all_reduce(total := torch.tensor(1 << rank))
        assert total == 2**size - 1
        time.sleep(0.1 * (rank == 0))  # The others are ahead, on their way to the next group.
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if master == "127.0.0.1" else "eth0"
    for backend in ("roundel", "roundel", "gloo"):
        form(backend)
    for backend in ("roundel", "gloo"):
        form(backend, init_method=f"tcp://{master}:{next(ports)}", rank=rank, world_size=size)
        os.environ["MASTER_PORT"] = next(ports)
        form(backend)
    say("ok", master)


def fails():
    """Rank 1 raises first and exits last, while rank 0 waits for it and rank 2 sleeps."""
    atexit.register(time.sleep, 1)
    roundel.init()
    if roundel.rank() == 1:
        raise ValueError("the real cause")
    atexit.unregister(time.sleep)
    time.sleep(600 * (roundel.rank() == 2))
    roundel.barrier()


def raises_while_others_sleep():
    roundel.init()
    if roundel.rank() == 1:
        raise ValueError("the real cause")
    time.sleep(600)


def every_collective():
    rank, size = roundel.rank(), roundel.size()
    ops = {"average": roundel.Average, "sum": roundel.Sum, "max": roundel.Max}
    for dtype in DTYPES:
        inputs = [sample(peer, (size + 1, 37), dtype) for peer in range(size)]
        own = inputs[rank]
        for name in [name for name in ops if meaningful(name, dtype)]:
            assert_same(roundel.allreduce(own, op=ops[name]), reduced(inputs, name))
        share = reduced(inputs, "sum").tensor_split(size)[rank]
        assert_same(roundel.reducescatter(own, op=roundel.Sum), share)
        ragged = torch.cat([x[:peer] for peer, x in enumerate(inputs)])
        assert_same(roundel.allgather(own[:rank]), ragged)
        assert_same(roundel.broadcast(own, size - 1), inputs[-1])
        assert_same(roundel.alltoall(own[:size]), torch.stack([x[rank] for x in inputs]))
    for dtype in (torch.float16, torch.bfloat16):
        for value in (30000.0, 2.0**-24):
            half = torch.full([301], value, dtype=dtype)
            assert torch.equal(roundel.allreduce(half), half)
    large = torch.arange(20_011.0)
    assert torch.equal(roundel.allreduce(large * (rank == 1), op=roundel.Sum), large)
    names = ["a", "b", "c"][:: -1 if rank % 2 else 1]
    handles = {n: roundel.allreduce_async(torch.tensor(float(ord(n))), name=n) for n in names}
    assert all(roundel.synchronize(handles[n]) == ord(n) for n in names)
    ends = roundel.add_process_set([0, size - 1])
    if rank in ends.ranks:
        assert roundel.allgather(torch.tensor([rank]), process_set=ends).tolist() == ends.ranks
    assert roundel.allgather_object(str(rank)) == list(map(str, range(size)))


def over_mpi():
    from mpi4py import MPI

    os.environ.update(ROUNDEL_SLOT_BYTES="256", ROUNDEL_CHUNK_BYTES="512")
    for hierarchical in "10":
        os.environ["ROUNDEL_HIERARCHICAL_ALLREDUCE"] = hierarchical
        roundel.init()
        job = lifecycle.current_job("test")
        assert job.rendezvous.communicator is not None and len(job.rank_table.hosts) == 2
        every_collective()
        roundel.shutdown()
    world = MPI.COMM_WORLD
    for among in (world.Split(world.rank % 2), [[2, 0], [1]][world.rank % 2]):
        lifecycle.start(lambda settings, among=among: bootstrap.find_ranks_among(settings, among))
        found = roundel.allgather_object(world.rank)
        assert found == (among if isinstance(among, list) else among.allgather(world.rank))
        roundel.shutdown()
    say("ok", world.rank, socket.gethostname())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
