"""Many ranks in one process: the real control code, with queues in place of sockets."""

import contextlib
import queue
import threading
from collections import Counter, defaultdict

from roundel._control.connecting import meet
from roundel._control.mailbox import Mailbox
from roundel._control.router import Router
from roundel._control.tree import Tree
from roundel._engine.engine import Activity
from roundel._health.stalls import Stalls
from roundel._job.transports import share_problems
from roundel._rendezvous import stores
from roundel._rendezvous.ranks import RankTable, own_info
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings
from roundel._transport.cpu.leaders import Leaders


class Traffic:
    """The messages and bytes that each rank has sent and received."""

    def __init__(self):
        self.messages, self.bytes = Counter(), Counter()

    def add(self, length, *ranks):
        for rank in ranks:
            self.messages[rank] += 1
            self.bytes[rank] += length

    def __iadd__(self, other):
        self.messages += other.messages
        self.bytes += other.bytes
        return self

    def busiest(self):
        return max(self.messages.values()), max(self.bytes.values())

    def total(self):
        return self.messages.total() // 2, self.bytes.total() // 2


def table_of(hosts):
    """`hosts` names the host of each rank."""
    info = own_info(Rendezvous(1, 2), Settings(), 0, "\0abcde")
    return RankTable(
        [
            info._replace(host=host, pid=100_000 + rank, worker=str(rank), port=40_000 + rank)
            for rank, host in enumerate(hosts)
        ]
    )


class Plane:
    """A `ControlPlane` whose router has no sockets."""

    def __init__(self, rank, table):
        self.router, self.now = Router(rank, Tree(table)), 0.0
        self.send, self.broadcast = self.router.send, self.router.broadcast

    @property
    def judge(self):
        return self.router.tree.root()


class Simulation:
    def __init__(self, table):
        self.table = table
        self.planes = [Plane(rank, table) for rank in range(len(table.infos))]
        self.routers = {rank: plane.router for rank, plane in enumerate(self.planes)}  # The living.
        self.traffic = Traffic()

    def step(self, rank, peer, most=None):
        """Move frames from `rank` to `peer`, or find that the peer is dead. False if idle."""
        router = self.routers[rank]
        if peer not in self.routers:
            del router.outboxes[peer]
            if peer not in router.tree.gone:
                router.announce("ended", [peer])
            return True
        self.routers[peer].link(rank)
        frames = bytes(router.outboxes[peer]).splitlines(keepends=True)[:most]
        del router.outboxes[peer][: sum(map(len, frames))]
        for frame in frames:
            self.traffic.add(len(frame), rank, peer)
            self.routers[peer].receive(rank, frame)
        return bool(frames)

    def settle(self):
        """Deliver until nothing moves."""
        moved = True
        while moved:
            moved = False
            for rank, router in self.routers.items():
                router.repair()
                router.upkeep(memory=60)
                for peer in list(router.outboxes):
                    moved |= self.step(rank, peer)

    def take_traffic(self):
        traffic, self.traffic = self.traffic, Traffic()
        return traffic

    def show_events(self, parts):
        for rank, router in self.routers.items():
            events, router.events = router.events, []
            for event in events:
                parts[rank].handle(event)


def _length(value):
    if isinstance(value, list | tuple):
        return sum(map(_length, value))
    return len(value) if isinstance(value, str | bytes) else 8


class _Unanswered(Exception):
    pass


def rendezvous_traffic(table):
    """The store's requests from rank 1, and from rank 0, which is made to come last.

    Every rank that is not the last makes the same ones, so the others only sign in.
    """
    (store, _), size, traffic = stores.serve("127.0.0.1"), len(table.infos), Traffic()

    def arrive(rank, traffic, before_waiting):
        def request(method, *arguments):
            if method == "get":
                before_waiting()
            answer = store.request(method, *arguments)
            traffic.add(_length([arguments, answer]), rank)
            return answer

        meet(Rendezvous(rank, size, stores.Store(request)), table.infos[rank], 60)

    def leave():
        raise _Unanswered

    for rank in range(2, size):
        with contextlib.suppress(_Unanswered):
            arrive(rank, Traffic(), leave)
    arrive(1, traffic, lambda: arrive(0, traffic, lambda: None))
    return traffic


class _ReplayedMail:
    """For code that would block: it is run again from its start, until all its mail has come."""

    def __init__(self, plane):
        self.mailbox, self._posted = Mailbox(plane), set()
        self.handle = self.mailbox.handle

    def post(self, topic, value, peers):
        self.mailbox.post(topic, value, [p for p in peers if (topic, p) not in self._posted])
        self._posted.update((topic, peer) for peer in peers)

    def take(self, topic, peer, check):
        if not (found := self.mailbox.collect(topic, [peer], 0)):
            raise _Unanswered
        return found[peer]


def forming_traffic(simulation):
    """The mail that forms the group of all ranks."""
    hosts, mails = simulation.table.hosts, [_ReplayedMail(plane) for plane in simulation.planes]
    for first, *others in hosts:
        mails[first].post("segment", {"path": "/proc/100000/fd/10", "name": "r" * 24}, others)
    waiting = set(simulation.routers)
    while waiting:
        for rank in list(waiting):
            try:
                share_problems(mails[rank], rank, hosts, None, None)
            except _Unanswered:
                continue
            waiting.remove(rank)
        simulation.settle()
        simulation.show_events(mails)
    return simulation.take_traffic()


class QueueLink:
    def __init__(self, rank, queues, traffic):
        self._rank, self._queues, self._traffic = rank, queues, traffic
        self.peers = set()

    def send(self, tensor, peer, tag):
        if tensor.numel():
            self._traffic.add(tensor.nbytes, self._rank)
            self._queues[peer].put((self._rank, tensor))
            self.peers.add(peer)
        return []

    def receive(self, tensor, peer, tag):
        return [(tensor, peer)] if tensor.numel() else []

    def wait(self, transfers):
        for tensor, peer in transfers:
            arrived = self._queues[self._rank, "arrived"]
            while not arrived[peer]:
                sender, data = self._queues[self._rank].get(timeout=60)
                arrived[sender].append(data)
            tensor.copy_(arrived[peer].pop(0))
            self._traffic.add(tensor.nbytes, self._rank)
            self.peers.add(peer)


def among_leaders(count, work):
    """Run `work(leaders, index)` for each. Returns results, traffic, and the most peers of one."""
    queues = {rank: queue.SimpleQueue() for rank in range(count)}
    queues |= {(rank, "arrived"): defaultdict(list) for rank in range(count)}
    traffic, results = Traffic(), {}
    links = [QueueLink(rank, queues, traffic) for rank in range(count)]

    def run(rank):
        results[rank] = work(Leaders(rank, range(count), links[rank]), rank)

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[rank] for rank in range(count)], traffic, max(len(k.peers) for k in links)


def round_traffic(table):
    """One round in which all ranks agree, and the Gloo connections of a leader."""
    results, traffic, peers = among_leaders(
        len(table.hosts), lambda leaders, _: leaders.agree(bytes(16), True)
    )
    assert all(results)
    return traffic, peers


class _StalledGroup:
    def __init__(self, size, pending):
        self.ranks, self._pending = range(size), pending

    def activity(self):
        return Activity(7, self._pending, {})


def stall_traffic(simulation):
    """Rank 0 is saving, say, and all the others wait for it long enough to report."""
    size, settings = len(simulation.planes), Settings()
    stalls = [Stalls(r, size, plane, settings, {}) for r, plane in enumerate(simulation.planes)]
    for now in (0.0, 1.0):
        for rank, plane in enumerate(simulation.planes):
            plane.now = now
            group = _StalledGroup(size, {2**63: 'allreduce "loss"'} if rank else {})
            assert stalls[rank].review({0: group}, ()) is None
    simulation.settle()
    assert len(simulation.routers[0].events) == size - 1
    simulation.show_events(stalls)
    return simulation.take_traffic()


def loss_traffic(simulation):
    """Rank 0, the root and judge, dies. Every other rank learns of it."""
    del simulation.routers[0]
    simulation.settle()
    assert all(router.tree.gone == {0} for router in simulation.routers.values())
    return simulation.take_traffic()


def measure(size, per_host=8):
    """The figures of docs/benchmarks.md for a job of `size` ranks."""
    table = table_of([f"node{rank // per_host:04}" for rank in range(size)])
    simulation = Simulation(table)
    simulation.settle()
    links = [len(router.outboxes) for router in simulation.routers.values()]
    start = rendezvous_traffic(table)
    requests = start.messages[1]
    start += forming_traffic(simulation)
    round_, peers = round_traffic(table)
    start += round_  # The first barrier.
    for _ in range(2 * peers):  # Gloo's addresses, of about this length, each way.
        start.add(400, 0)
    stall, loss = stall_traffic(simulation), loss_traffic(simulation)
    figures = {
        "control connections of a rank that is no leader": max(
            count for rank, count in enumerate(links) if rank % per_host
        ),
        "control connections of the busiest leader": max(links),
        "store requests of a rank": requests,
        "Gloo connections of a leader, for agreement": peers,
    }
    for name, (messages, length) in {
        "start-up, busiest rank": start.busiest(),
        "round, busiest rank": round_.busiest(),
        "stall, all ranks": stall.total(),
        "loss of rank 0, all ranks": loss.total(),
    }.items():
        figures |= {f"{name}: messages": messages, f"{name}: bytes": length}
    return figures
