"""How a sum becomes part of the stored value: it replaces it, or a function combines the two."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel.checkpoint import CheckpointError
from roundel.kvstore._entry import Entry, Key, Options, Update


class Rule:
    """Replaces the value. Subclasses are the updaters and the optimizers."""

    def options(self, entry: Entry) -> Options:
        """What an update of `entry` would use now. Ranks must agree on it."""
        return {}

    def apply(self, updates: Sequence[Update]) -> None:
        for update in updates:
            update.entry.value.data = update.total.to_dense()

    def state(self, what: str, entries: Mapping[Key, Entry], with_options: bool) -> Any:
        """Nested lists, tuples and dicts of tensors and plain values."""
        raise _stateless(what)

    def restore(self, what: str, entries: Mapping[Key, Entry], state: Any) -> None:
        """Load what `state` gave, or raise and change nothing."""
        raise _stateless(what)


def check_optimizer(what: str, state: Any, name: str) -> None:
    if state["optimizer"] != name:
        raise CheckpointError(
            f"{what} has the state of {state['optimizer']}, and the store uses {name}."
        )


def _stateless(what: str) -> RuntimeError:
    return RuntimeError(f"{what}: the store has no optimizer. Call set_optimizer() first.")


class Updater(Rule):
    def __init__(self, function: Callable[[Any, Any, Any], object]) -> None:
        if not callable(function):
            raise TypeError(
                f"set_updater takes a function (key, summed, stored), not {function!r:.80}."
            )
        self.function = function

    def options(self, entry: Entry) -> Options:
        return {"updater": "custom"}

    def call(self, update: Update) -> None:
        arrays: list[Any] = [update.total, update.entry.value.data]
        if update.entry.is_numpy:
            arrays = [array.to_dense().numpy() for array in arrays]
        self.function(update.entry.key, *arrays)

    def apply(self, updates: Sequence[Update]) -> None:
        failure = None
        for update in updates:
            try:
                self.call(update)
            except Exception as error:  # The other keys are still updated.
                error.add_note(f"In the updater, for a push to key {update.entry.key!r}.")
                failure = failure or error
        if failure:
            raise failure
