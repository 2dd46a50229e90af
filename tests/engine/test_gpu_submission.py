"""The thread that submits a GPU's operation runs it, but only if that needs no wait."""

import threading
import time
from unittest import mock

import torch

import roundel
from roundel._engine.cuda.stream import CommunicationStream
from roundel._engine.launch_order import Turns
from roundel._job.lifecycle import current_job


def test_the_last_rank_to_submit_plays_the_round_itself(ranks, tmp_path):
    def work():
        engine, threads = current_job("test").world, []

        def run(comm_stream, batch, host, work):
            threads.append(threading.current_thread().name)
            work(host)

        def admit(comm_stream, request):
            request.fence = mock.Mock()

        def submit(request, submit=engine.submit, **options):
            request.on_gpu, request.direct = True, None
            submit(request, **options)

        def until(condition):
            while not condition():
                time.sleep(0.001)

        with (
            mock.patch.multiple(CommunicationStream, run=run, admit=admit, is_prompt=True),
            mock.patch.object(Turns, "may_wait", False),
        ):
            if roundel.rank() == 1:
                until((tmp_path / "submitted").exists)
                until(engine.segment.awaited)
            with mock.patch.object(engine, "submit", submit):
                handle = roundel.allreduce_async(torch.tensor(1 + roundel.rank()), op="sum")
            (tmp_path / "submitted").touch()
            until(handle.done)
        return handle.wait().item(), threads

    assert ranks(2).run(work) == [(3, ["roundel"]), (3, ["MainThread"])]
