"""The control plane under back pressure, and the mailbox on top of it."""

import ctypes
import os
import random
import socket
import threading

import roundel
from roundel._control import channel
from roundel._control.plane import Disconnected, GilHeld, Received
from roundel._control.tree_plane import TreePlane
from roundel._job.lifecycle import current_job
from roundel._rendezvous.addresses import LOOPBACK, listen
from roundel._rendezvous.ranks import RankTable, own_info
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings


def narrow_pair():
    """Two control planes, joined by a connection that takes a few kilobytes at a time."""
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    settings = Settings(peer_timeout=0.16, stall_check_time_seconds=1)
    table = RankTable([own_info(Rendezvous(rank, 2), settings, 0) for rank in range(2)])
    sender = TreePlane(0, table, listen(LOOPBACK), [channel.Channel(1, near)], settings)
    return sender, TreePlane(1, table, listen(LOOPBACK), [channel.Channel(0, far)], Settings())


def test_short_writes_lose_no_message_and_no_part_of_a_stack_dump(ranks):
    def deep(levels, done):
        return deep(levels - 1, done) if levels else done.wait()

    def work():
        choice, done = random.Random(1), threading.Event()
        for _ in range(4):  # They come before the main thread in a dump, and take over 16 KB.
            threading.Thread(target=deep, args=[90, done]).start()
        sender, receiver = narrow_pair()
        sent = [{"kind": "test", "text": "é\0\1\2\n" * choice.randrange(900)} for _ in range(12)]
        for message in sent:
            sender.send(1, message)
        ctypes.PyDLL(None).usleep(600_000)  # It holds the GIL.
        messages, dumps = [], []
        while len(messages) < len(sent) or not dumps:
            list(sender.events(0))
            for event in receiver.events(0.01):
                messages += [event.message] if isinstance(event, Received) else []
                dumps += [event.stacks] if isinstance(event, GilHeld) else []
        done.set()
        sender.close()
        while Disconnected(0) not in receiver.events(0.01):
            pass
        receiver.close()
        assert messages == sent
        assert dumps[0].count(" in deep\n") == 4 * 91 and " in work\n" in dumps[0]

    ranks(1, init=False).run(work, timeout=60)


def test_mail_outlives_its_sender_and_nobody_waits_for_a_lost_rank(fresh_ranks):
    def work():
        mailbox = current_job("test").watchdog.mailbox
        if roundel.rank() == 2:
            os._exit(1)
        if roundel.rank() == 1:
            mailbox.post("sums", list(range(300_000)), [0])
            return roundel.shutdown()
        assert mailbox.collect("sums", [1, 2], 600) == {1: list(range(300_000))}
        return mailbox.collect("another topic", [1, 2], 600)

    assert fresh_ranks("aab").attempt(work, timeout=60)[:2] == [{}, None]
