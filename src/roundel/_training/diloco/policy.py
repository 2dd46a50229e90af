"""The update policy that sends fragments and takes outer steps on a fixed schedule.

A fragment leaves after one step of every `every`, and its outer step follows exactly `delay` steps
later, however early the data has arrived. So no result depends on timing.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives.process_set import global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import DeadlockError, MismatchError, PeerLostError, RoundelError
from roundel._training import buffers, snapshots
from roundel._training.checks.replicas import checksums
from roundel._training.diloco import equality
from roundel._training.diloco.fragments import Fragment, Shared, cut
from roundel._training.diloco.options import OuterOptions
from roundel._training.gradients.tracker import Tracker
from roundel._training.locality import locality_of
from roundel._training.parameters import Named
from roundel._training.updates import PER_RANK, UpdatePolicy, indexed

KEY = "diloco"
"""The key of the policy's state in `state_dict()`, and of its residuals among each rank's own."""

_VERSION = 1


class OuterSteps(UpdatePolicy):
    extends_state = moves_unused = True

    def __init__(self, options: OuterOptions) -> None:
        super().__init__()
        self._options = options
        self._steps = 0
        self._shared: dict[Tensor, Shared] = {}  # In the order in which the fragments hold them.
        self._fragments: dict[int, Fragment] = {}

    def update(self, optimizer: Optimizer, tracker: Tracker, step: Callable[[], Any]) -> Any:
        self._prepare(tracker)
        result = step()
        self._advance(tracker)
        return result

    @eager
    @torch.no_grad()
    def _prepare(self, tracker: Tracker) -> None:
        """Catch up with what the script has done to the parameters since the last step."""
        named = _trained(tracker, lambda p: p.requires_grad or p.grad is not None)
        if any(p.is_cuda for _, p in named[:1]) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "DiLoCo's step() cannot be captured in a CUDA graph, since it sends another "
                "fragment each time. Call it outside the graph."
            )
        snapshots.before_writing_weights()  # The inner step, which would do this, may be skipped.
        changed = [id(p) for _, p in named] != list(map(id, self._shared))
        if changed:
            self._finish_all(tracker)
            current = {p for _, p in named}
            frozen = _trained(tracker, lambda p: p in self._shared and p not in current)
            equality.average(frozen, tracker.name)
        if fresh := [(name, p) for name, p in named if self._should_be_equal(p)]:
            equality.check(fresh, tracker, self._options, with_options=not self._steps)
            self._set_anchors([p for _, p in fresh])
        if changed:
            self._arrange({p: self._shared[p] for _, p in named})

    def _should_be_equal(self, parameter: Tensor) -> bool:
        return parameter not in self._shared or self._shared[parameter].checksum is not None

    def _set_anchors(self, parameters: list[Tensor]) -> None:
        """Start afresh from weights that are new, or that the script has set by itself."""
        for parameter, checksum in zip(parameters, checksums(parameters), strict=True):
            if parameter not in self._shared or self._shared[parameter].checksum != checksum:
                self._shared[parameter] = Shared.of(parameter)
            self._shared[parameter].checksum = None

    def _arrange(self, shared: dict[Tensor, Shared]) -> None:
        self._shared, self._fragments = shared, cut(shared, self._options.every)

    @eager
    @torch.no_grad()
    def _advance(self, tracker: Tracker) -> None:
        self._steps += 1
        every, delay = self._options.every, self._options.delay
        if leaving := self._fragments.get((self._steps - 1) % every + 1):
            leaving.measure()
        with _advice():
            self._send_all(tracker)
            if arriving := self._fragments.get((self._steps - delay - 1) % every + 1):
                arriving.take_outer_step(self._options)
            mode, model = tracker.options.buffers, tracker.parameters.model
            if mode and model is not None and self._steps % every == 0:
                buffers.equalize(model, mode, f"{tracker.name}, buffers", global_process_set)

    def _send_all(self, tracker: Tracker) -> None:
        """Besides a new fragment, these are the ones that were in flight in a loaded state."""
        for number, fragment in enumerate(self._fragments.values()):
            if fragment.change is not None:
                fragment.send(f"{tracker.name}, DiLoCo fragment {number}", self._options)

    def _finish_all(self, tracker: Tracker) -> None:
        self._send_all(tracker)
        for fragment in self._fragments.values():
            fragment.take_outer_step(self._options)

    @torch.no_grad()
    def average(self, tracker: Tracker) -> None:
        """Give all replicas their mean weights.

        The anchors stay. So the mean change is as it was, and the next outer steps still take it.
        """
        snapshots.before_writing_weights()
        with _advice():
            equality.check_steps(self._steps, tracker.name)
            self._finish_all(tracker)
        equality.average(equality.everything(tracker), tracker.name)
        for shared, checksum in zip(self._shared.values(), checksums(self._shared), strict=True):
            if shared.checksum is None:
                shared.checksum = checksum

    def realign(self) -> None:
        """Forget the operations that are running. The next step starts them again."""
        for fragment in self._fragments.values():
            with contextlib.suppress(RoundelError):  # A rollback follows just such an error.
                fragment.wait()

    def _layout(self) -> list[int]:
        """What must be unchanged for saved fragments to be of use."""
        return [self._options.every, self._options.delay, *(p.numel() for p in self._shared)]

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        places = {parameter: place for place, parameter in enumerate(self._shared)}
        fragments = {str(step): fragment for step, fragment in self._fragments.items()}
        saved[KEY] = {
            "version": _VERSION,
            "steps": self._steps,
            "layout": self._layout(),
            "parameters": {
                index: vars(self._shared[p]) | {"place": places[p]}
                for p, index in indexed(optimizer, saved)
                if p in self._shared
            },
            "in_flight": {k: f.change for k, f in fragments.items() if f.change is not None},
        }
        residuals = {key: fragment.residual.state_dict() for key, fragment in fragments.items()}
        if residuals := {key: state for key, state in residuals.items() if state["values"]}:
            saved.setdefault(PER_RANK, {})[KEY] = residuals

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Without DiLoCo's state, it starts afresh from the weights that the next step finds."""
        own = saved.get(KEY, {"version": _VERSION, "steps": 0, "layout": None, "parameters": {}})
        if own["version"] != _VERSION:
            raise ValueError(
                f"This DiLoCo state has version {own['version']}, and this release of Roundel "
                f"reads version {_VERSION}. Upgrade Roundel."
            )
        yield saved
        self.realign()
        listed = {index: parameter for parameter, index in indexed(optimizer, saved)}
        entries = sorted(own["parameters"].items(), key=lambda pair: pair[1]["place"])
        self._arrange({listed[i]: Shared.loaded(listed[i], entry) for i, entry in entries})
        self._steps = own["steps"]
        # Otherwise no change is lost: it is still in the weights, and leaves in the next round.
        if own["layout"] == self._layout():
            residuals = saved.get(PER_RANK, {}).get(KEY, {})
            for step, fragment in self._fragments.items():
                change = own["in_flight"].get(str(step))
                fragment.change = None if change is None else change.cpu()
                if str(step) in residuals:
                    fragment.residual.load_state_dict(residuals[str(step)])


def _trained(tracker: Tracker, wanted: Callable[[Tensor], bool]) -> Named:
    """The `wanted` ones of the parameters that every replica has, in an order that ranks share."""
    names = tracker.parameters.names
    shared = {p for p in tracker.parameters.listed if not (locality_of(p) or is_lazy(p))}
    return sorted(((names[id(p)], p) for p in shared if wanted(p)), key=lambda pair: pair[0])


@contextlib.contextmanager
def _advice() -> Iterator[None]:
    """Explain the errors that replicas get when they are out of step with each other."""
    try:
        yield
    except (DeadlockError, MismatchError, PeerLostError) as error:
        if "anchors" in (text := str(error)):
            first = text.rpartition("\n")[0]
            error.args = (f"{first}\n{equality.SAME_STATE_ADVICE}",)
        elif not isinstance(error, PeerLostError) or "shut down without" in text:
            error.args = (f"{text}\n{equality.SAME_STEPS_ADVICE}",)
        raise
