"""Orders a change of weights after the copies that a background save has begun on the GPU."""

from typing import Any

import torch

from roundel._collectives.verbs.forms import eager

unawaited: list[tuple[torch.device, torch.cuda.Event]] = []


@eager
def before_writing_weights(*_: Any) -> None:
    """Every optimizer's step calls this, as a hook. The current stream waits, and not the host."""
    while unawaited:
        device, copied = unawaited.pop()
        torch.cuda.current_stream(device).wait_event(copied)
