"""What the shared code needs from Keras, where Keras 2 and Keras 3 spell it differently."""

import abc
from collections.abc import Sequence
from typing import Any

from horovod._keras.bridge import Bridge


def inner(optimizer: Any) -> Any:
    """The optimizer that has the slots: a `LossScaleOptimizer` leaves them to the one it wraps."""
    return getattr(optimizer, "inner_optimizer", optimizer)


class Version(abc.ABC):
    """A *slot* is a variable that an optimizer keeps for a weight, such as its momentum."""

    optimizer_types: tuple[type, ...]
    loss_scale_types: tuple[type, ...]
    mixin: type  # The subclass of `wrapper.Distributed` that knows these optimizers' methods.

    def __init__(self, keras: Any) -> None:
        self.keras = keras

    @property
    @abc.abstractmethod
    def bridge(self) -> Bridge:
        """The bridge to the back end."""

    @abc.abstractmethod
    def to_tensor(self, value: Any) -> Any:
        """A number, list or array as a tensor of the back end."""

    @abc.abstractmethod
    def to_numpy(self, value: Any) -> Any:
        """A copy of what a variable or a tensor holds now."""

    def evaluated(self, tensor: Any) -> Any:
        """`tensor`, or its value if Keras runs in a TensorFlow 1 session."""
        return tensor

    def assign(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        """Their values, left on their devices where that is possible."""
        return [*map(self.bridge.value_of, variables)]

    def broadcast(self, values: Sequence[Any], root: int, **options: Any) -> list[Any]:
        """The root's results of `values_of`."""
        return self.bridge.broadcast(values, root, **options)

    def weights(self, model: Any) -> list[Any]:
        """Those that the model has made so far, with the values of the latest step."""
        return list(model.weights)

    def global_variables(self) -> list[Any]:
        """Those of the graph, if Keras runs in a TensorFlow 1 session."""
        return []

    @abc.abstractmethod
    def build(self, optimizer: Any, variables: list[Any]) -> None:
        """Make the slots for `variables`, unless the optimizer has them."""

    @abc.abstractmethod
    def trained(self, optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
        """For each variable that the optimizer is built for, its index in `weights`, or None."""

    @abc.abstractmethod
    def state(self, optimizer: Any, without: Sequence[Any] = ()) -> list[Any]:
        """The optimizer's variables, except the slots of the weights in `without`."""

    @abc.abstractmethod
    def initial_state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        """The values that `state` had when it was made. `weights` are those of the model."""

    def velocities(self, optimizer: Any) -> list[Any]:
        """The slots of momentum that has been multiplied by the learning rate."""
        optimizer = inner(optimizer)
        if isinstance(optimizer, self.keras.optimizers.SGD):
            slots = getattr(optimizer, "momentums", [])
        elif isinstance(optimizer, self.keras.optimizers.RMSprop):
            slots = getattr(optimizer, "_momentums", [])
        else:
            return []
        return [slot for slot in slots if slot is not None and optimizer.momentum]

    @abc.abstractmethod
    def public_names(self, cls: type) -> dict[str, Any]:
        """The attributes, besides its name, by which Keras saves a class."""

    def allow_collectives(self, model: Any) -> None:  # noqa: B027
        """Prepare a model that was compiled before it was saved."""
