"""Saving and loading wait for a GPU's stream before they copy. The GPU here is make-believe."""

import contextlib
import pickle
from unittest import mock

import torch

from roundel._engine.cuda import serialization


def test_only_storages_of_a_gpu_that_exists_are_waited_for(fresh_ranks):
    def work():
        serialization.wait_without_the_gil()
        serialization.wait_without_the_gil()
        with (
            mock.patch("torch.cuda.device_count", return_value=2),
            mock.patch("torch.cuda.current_stream") as stream,
        ):
            assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]
            on_gpu = mock.Mock(device=torch.device("cuda", 1))
            assert torch.serialization.location_tag(on_gpu) == "cuda:1"
            for location in "cuda", "cuda:0", "cuda:2", "meta":
                with contextlib.suppress(RuntimeError):  # There is no real GPU to load on.
                    torch.serialization.default_restore_location(torch.UntypedStorage(1), location)
        assert stream.return_value.synchronize.call_count == stream.call_count
        return [str(call.args[0]) for call in stream.call_args_list]

    assert fresh_ranks(1).run(work) == [["cuda:1", "cuda", "cuda:0"]]
