import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

EXAMPLE = str(Path(__file__).parents[2] / "examples/kvstore.py")


def test_the_example_learns_alike_with_either_store(ranks):
    def work(store):
        arguments = [EXAMPLE, "--devices", "cpu", "cpu", "--epochs", "6", "--store", store]
        with (
            mock.patch.object(sys, "argv", arguments),
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            runpy.run_path(EXAMPLE, run_name="__main__")
        return out.getvalue()

    job = ranks("ab")
    first, second = (job.run(work, store)[0] for store in ("dist_sync_device", "device"))
    assert first == second and float(first.removeprefix("test accuracy:")) > 0.9
