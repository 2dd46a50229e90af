"""Error feedback: what rounding left out of one message is added to the next."""

from typing import Any

import torch
from torch import Tensor

_VERSION = 1
# GradScaler halves its scale after each step that it skips, and a residual is in the old scale.
_MOST_DISCARDS = 2


class Residual:
    """What one rank has yet to send of some tensors.

    It has a flat float32 tensor for each *layout*: a key that stands for all that gives the
    elements their meaning, such as the rank, the hosts and the tensors' lengths. So after any
    change of these it starts from zero, and another rank's state does no harm.

    Each use builds on the last. `commit` makes the uses so far final, and `discard` undoes them.
    """

    def __init__(self) -> None:
        self._committed: dict[str, Tensor] = {}
        self._pending: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}  # Fresh pages would cost more than the rounding does.
        self._discards = 0  # Since the last commit.

    @property
    def is_pending(self) -> bool:
        """Whether it has been used since the last `commit` or `discard`."""
        return bool(self._pending)

    @torch.inference_mode(False)
    def advance(
        self, layout: str, length: int, device: torch.device
    ) -> tuple[Tensor | None, Tensor]:
        """Begin a use. Returns what to add (None for zeros), and where to put what is left out."""
        if (pending := self._pending.get(layout)) is not None:
            pending = self._pending[layout] = pending.to(device)
            return pending, pending
        if (before := self._committed.get(layout)) is not None:
            before = self._committed[layout] = before.to(device)
        after = self._spare.pop(layout, None)
        if after is None or after.device != device:
            after = torch.empty(length, dtype=torch.float32, device=device)
        self._pending[layout] = after
        return before, after

    def commit(self, skipped: Tensor | None = None) -> None:
        """The results have been used, unless the scalar `skipped` is not zero.

        That may be on a GPU, where the host does not wait for it. If it is set, nothing is kept.
        """
        if not self._pending:
            return
        committed, spare = self._pending, {}
        for layout, values in committed.items():
            if skipped is not None:
                values.mul_(skipped.to(values.device) == 0)
            if (old := self._committed.get(layout)) is not None:
                if values.is_cuda:  # A CUDA graph needs each to keep its address.
                    committed[layout], spare[layout] = old.copy_(values), values
                else:
                    spare[layout] = old
        self._committed, self._pending, self._spare, self._discards = committed, {}, spare, 0

    def discard(self) -> None:
        """The results since the last `commit` will not be used."""
        if not self._pending:
            return
        self._pending, self._spare = {}, self._pending
        self._discards += 1
        if self._discards > _MOST_DISCARDS:
            self._committed = {}

    def state_dict(self) -> dict[str, Any]:
        """What has been committed. As in PyTorch, the tensors are not copies."""
        # Gradients are not saved, so a resumed run has discarded what is pending.
        discards = self._discards + self.is_pending
        values = dict(self._committed) if discards <= _MOST_DISCARDS else {}
        return {"version": _VERSION, "values": values, "discards": discards}

    @torch.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _VERSION:
            raise ValueError(
                f"The residual of the compression has version {state.get('version')!r:.20}, and "
                f"this release of Roundel reads version {_VERSION}. Install a newer release."
            )
        self._committed = {
            layout: values.to(torch.float32, copy=True)
            for layout, values in state["values"].items()
        }
        self._pending, self._spare, self._discards = {}, {}, state["discards"]
