"""Keras 2, with both its kinds of optimizer, eagerly or in a TensorFlow 1 session."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from horovod._keras.bridge import Bridge
from horovod._keras.gradients import Reducer, has_distributed_tape
from horovod._keras.versions.base import Version, inner
from horovod._keras.wrapper import Distributed

Pairs = list[tuple[Any, Any]]

# For each optimizer's reducer: the ids of the variables whose gradients the optimizer has computed,
# and whether that pass was the last of a step.
_computed = weakref.WeakKeyDictionary[Reducer, dict[int, Any]]()


def _in_session() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def _operation(result: Any) -> Any:
    """The branches of a condition must return one kind of thing, and optimizers return several."""
    return tf.group([] if result is None else result)


class _Distributed(Distributed):
    """As in Horovod, the methods that compute gradients return them reduced, so that a script can
    clip them. `apply_gradients` reduces those that have come from neither these nor a distributed
    tape.
    """

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return self._hand_out(self._plain().compute_gradients(*args, **kwargs))

    def _compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return self._hand_out(self._plain()._compute_gradients(*args, **kwargs))

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        pairs = zip(self._plain().get_gradients(loss, params), tf.nest.flatten(params), strict=True)
        return [gradient for gradient, _ in self._hand_out(pairs)]

    def minimize(self, *args: Any, **kwargs: Any) -> Any:
        before = dict(_computed.setdefault(self._reducer, {}))
        try:
            return type(self._plain()).minimize(self, *args, **kwargs)
        finally:  # It has applied what it computed, so later gradients may come from anywhere.
            _computed[self._reducer] = before

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        plain, pairs = self._plain(), list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        computed = _computed.setdefault(self._reducer, {})
        if variables and all(id(variable) in computed for variable in variables):
            due = computed[id(variables[0])]
        elif all(map(has_distributed_tape, variables)):
            due = True
        else:
            pairs, due = self._collect(pairs)
        if due is True:
            return plain.apply_gradients(pairs, *args, **kwargs)
        # As in Horovod, `iterations` counts every pass: old scripts' schedules are in batches.
        return self._when_due(
            due,
            variables,
            lambda: _operation(plain.apply_gradients(pairs, *args, **kwargs)),
            lambda: _operation(plain.iterations.assign_add(1)),
        )

    def _collect(self, pairs: Pairs) -> tuple[Pairs, Any]:
        variables = [variable for _, variable in pairs]
        reduced, due = self._reducer.collect([gradient for gradient, _ in pairs], variables)
        return list(zip(reduced, variables, strict=True)), due

    def _hand_out(self, pairs: Iterable[tuple[Any, Any]]) -> Pairs:
        reduced, due = self._collect(list(pairs))
        _computed.setdefault(self._reducer, {}).update(
            {id(variable): due for _, variable in reduced}
        )
        return reduced


class Keras2(Version):
    mixin = _Distributed

    def __init__(self, keras: Any) -> None:
        super().__init__(keras)
        self._legacy = keras.optimizers.legacy.Optimizer
        self.optimizer_types = (keras.optimizers.Optimizer, self._legacy)
        # The public class only chooses between a subclass for each kind of optimizer.
        self.loss_scale_types = tuple(keras.mixed_precision.LossScaleOptimizer.__subclasses__())

    @functools.cached_property
    def bridge(self) -> Bridge:
        from horovod.tensorflow._bridge import TensorFlowBridge

        return TensorFlowBridge()

    def to_tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def to_numpy(self, value: Any) -> Any:
        return np.array(self.keras.backend.get_value(value))

    def evaluated(self, tensor: Any) -> Any:
        return self.keras.backend.get_value(tensor) if _in_session() else tensor

    def assign(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        if _in_session():
            self.keras.backend.batch_set_value(list(zip(variables, values, strict=True)))
        else:
            super().assign(variables, values)

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        if _in_session():
            return list(self.keras.backend.batch_get_value(variables))
        return super().values_of(variables)

    def broadcast(self, values: Sequence[Any], root: int, **options: Any) -> list[Any]:
        return (Bridge() if _in_session() else self.bridge).broadcast(values, root, **options)

    def weights(self, model: Any) -> list[Any]:
        try:
            return super().weights(model)
        except ValueError:  # It is not built.
            return []

    def global_variables(self) -> list[Any]:
        return tf.compat.v1.global_variables() if _in_session() else []

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        optimizer = inner(optimizer)
        with tf.init_scope():
            if isinstance(optimizer, self._legacy):
                optimizer._create_all_weights(variables)
            else:
                optimizer.build(variables)

    def trained(self, optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
        optimizer = inner(optimizer)
        legacy = isinstance(optimizer, self._legacy)
        keys = optimizer._slots if legacy else getattr(optimizer, "_index_dict", ())
        position = {_key(weight): i for i, weight in enumerate(weights)}
        return [position.get(key) for key in keys]

    def state(self, optimizer: Any, without: Sequence[Any] = ()) -> list[Any]:
        # Keras leaves the loss scale and the learning rate out of its list.
        scale = getattr(optimizer, "_loss_scale", None)
        optimizer = inner(optimizer)
        found = [optimizer.iterations, *getattr(scale, "_weights", {}).values()]
        if isinstance(rate := getattr(optimizer, "learning_rate", None), tf.Variable):
            found.append(rate)
        if isinstance(optimizer, self._legacy):
            # Its own list is in the order of creation, which ranks need not share.
            slots = {id(v): key for key, own in optimizer._slots.items() for v in own.values()}
            found += [v for v in optimizer.weights if id(v) not in slots and v is not found[0]]
            skipped = set(map(_key, without))
            kept = [own for key, own in optimizer._slots.items() if key not in skipped]
            return found + [slot for own in kept for slot in own.values()]
        # Nothing but its name ties a slot to its weight.
        endings = tuple(f"/{weight._shared_name}:0" for weight in without)
        return found + [v for v in optimizer.variables[1:] if not v.name.endswith(endings)]

    def initial_state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        # The optimizer keeps no reference to a variable outside the model. Slots start from one
        # number, so any variable can stand in for it.
        trained = self.trained(optimizer, weights)
        twin = type(optimizer).from_config(optimizer.get_config())
        self.build(twin, [tf.Variable(0.0) if i is None else weights[i] for i in trained])
        pairs = zip(self.values_of(self.state(twin)), self.state(optimizer), strict=True)
        return [np.full(v.shape, value, v.dtype.as_numpy_dtype) for value, v in pairs]

    def velocities(self, optimizer: Any) -> list[Any]:
        optimizer, legacy = inner(optimizer), self.keras.optimizers.legacy
        if isinstance(optimizer, legacy.SGD | legacy.RMSprop):
            return [own["momentum"] for own in optimizer._slots.values() if "momentum" in own]
        return super().velocities(optimizer)

    def public_names(self, cls: type) -> dict[str, Any]:
        names = {key: value for key, value in vars(cls).items() if "_api_names" in key}
        return names | {"__module__": cls.__module__}


def _key(variable: Any) -> str:
    """The key under which optimizers keep a variable's slots."""
    return str(variable._shared_name if _in_session() else variable._unique_id)
