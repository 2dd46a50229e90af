"""The stall check for work on a GPU, with events and a clock that the test moves."""

from unittest import mock

import pytest

from roundel._engine.cuda.progress import Progress
from roundel._engine.request import Request, Spec
from roundel._errors import DeadlockError
from roundel._log import log
from roundel._settings import Settings


@pytest.fixture
def warnings():
    with mock.patch.object(log, "warning") as warning:
        yield lambda: [call.args[1] for call in warning.call_args_list]


def queue(names, **settings):
    progress = Progress(Settings(**settings), "the GPU of rank 3")
    events = [mock.Mock(**{"query.return_value": False}) for _ in names]
    for name, event in zip(names, events, strict=True):
        progress.add(Request(Spec("allreduce"), name), event)
    return progress, events


def test_only_the_operation_that_stands_still_is_timed(warnings):
    progress, events = queue("abc", stall_shutdown_time_seconds=150)
    assert not progress.review(0) and not progress.review(59)
    events[0].query.return_value = True
    assert not progress.review(60) and not progress.review(119) and not warnings()
    assert not progress.review(120) and not progress.review(121)
    (text,) = warnings()
    assert text.startswith('allreduce "b" has stood still on the GPU of rank 3 for 60 s')
    assert "usual causes" in text
    error = progress.review(210).error("barrier")
    assert isinstance(error, DeadlockError) and "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS" in str(error)
    events[2].query.return_value = True
    assert not progress.review(999) and len(warnings()) == 1


def test_it_can_be_turned_off(warnings):
    progress, _ = queue("a", stall_check_disable=True, stall_shutdown_time_seconds=1)
    assert not progress.review(0) and not progress.review(999) and not warnings()


def test_connecting_gets_the_warning_and_is_left_to_the_start_timeout(warnings):
    progress, _ = queue("", stall_shutdown_time_seconds=5)
    assert not any(progress.review(now, 'allreduce "a"') for now in (0, 59, 60))
    assert not progress.review(61) and not progress.review(200, 'allreduce "a"')
    (text,) = warnings()
    assert text.startswith('allreduce "a" has waited 60 s for NCCL to connect the GPU of rank 3')
