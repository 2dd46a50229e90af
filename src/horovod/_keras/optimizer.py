"""Makes a Keras optimizer reduce its gradients before it does anything else with them."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from horovod._keras.backend import bridge
from horovod._keras.gradients import Accumulator, Reducer
from roundel import Average, Compression, ProcessSet, global_process_set
from roundel._adapter import Op, Options


class _Distributed:
    """A mixin that precedes the optimizer's own class. Its fields are set on a class made for each
    wrapper, because the wrapper shares its instance dictionary with the wrapped optimizer.
    """

    _plain: Callable[[], Any]  # Not the optimizer itself, which Keras would find and save.
    _reducer: Reducer
    _accumulator: Accumulator | None

    def __getattr__(self, name: str) -> Any:
        if name != "_optimizer":  # Outside code reads it. Keras would save a property's value.
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._plain()

    def register_local_var(self, var: Any) -> None:
        """Leave `var` to each rank: its gradient is not reduced, and it is not broadcast."""
        self._reducer.keep_local(var)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        plain = self._plain()
        gradients, variables = zip(*grads_and_vars, strict=True)

        def update(reduced: list[Any]) -> None:
            plain.apply_gradients(list(zip(reduced, variables, strict=True)))

        self._step(gradients, list(variables), update, lambda: None)
        return plain.iterations

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        plain = self._plain()
        if not len(grads) or (trainable_variables is None and not plain.built):
            plain.apply(grads, trainable_variables)  # Nothing to do, or Keras's own error.
            return
        given = trainable_variables is not None
        variables = list(trainable_variables if given else plain._trainable_variables)

        def update(reduced: list[Any]) -> None:
            plain.apply(reduced, variables)

        self._step(grads, variables, update, lambda: None)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        plain = self._plain()
        if not plain.built:  # For Keras's own error.
            return plain.stateless_apply(optimizer_variables, grads, trainable_variables)
        return self._step(
            grads,
            plain._trainable_variables,
            lambda reduced: plain.stateless_apply(
                optimizer_variables, reduced, trainable_variables
            ),
            lambda: (list(trainable_variables), list(optimizer_variables)),
            trainable_variables,
        )

    def _step(
        self,
        gradients: Sequence[Any],
        variables: list[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
        values: Sequence[Any] | None = None,
    ) -> Any:
        if self._accumulator is None:
            return update(self._reducer.reduce(gradients, variables, values))
        build(self._plain(), variables)  # A branch of a graph cannot make variables.
        sums, due = self._accumulator.add(gradients, variables)

        def finish() -> Any:
            return update(self._reducer.reduce(sums, variables, values))

        if isinstance(due, bool):
            return finish() if due else skip()
        return keras.ops.cond(due, finish, skip)


def build(optimizer: Any, variables: list[Any]) -> None:
    if not optimizer.built:
        with keras.name_scope(optimizer.name):
            optimizer.build(variables)
        optimizer.built = True


def local_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._reducer.local.values()) if isinstance(optimizer, _Distributed) else []


def _class_for(plain: Any, reducer: Reducer, accumulator: Accumulator | None) -> type:
    fields: dict[str, Any] = {"_reducer": reducer, "_accumulator": accumulator}
    fields["_plain"] = lambda self: plain
    for method in ("apply", "apply_gradients"):
        fields[method] = bridge().unconverted(getattr(_Distributed, method))
    # Keras saves a class by its names. With the plain one's, a checkpoint opens without Horovod.
    base = type(plain)
    builtin = base.__module__.startswith("keras.src.") and hasattr(keras.optimizers, base.__name__)
    fields["__module__"] = "keras.optimizers" if builtin else base.__module__
    cls = type(base.__name__, (_Distributed, base), fields)
    package, _, name = keras.saving.get_registered_name(base).partition(">")
    if name:
        for each in (cls, base):  # A name loads as the class that was registered last.
            keras.saving.register_keras_serializable(package, name)(each)
    return cls


def _sharing_state(optimizer: Any, cls: type) -> Any:
    shared: Any = object.__new__(cls)
    object.__setattr__(shared, "__dict__", vars(optimizer))
    return shared


@functools.cache
def _reduce_before_loss_scaling() -> None:
    """Turn every `LossScaleOptimizer(distributed)` into `distributed(LossScaleOptimizer(plain))`.

    Under mixed_float16, `compile` wraps the optimizer in one, and offers no hook. Left that way,
    a rank whose own gradients overflow would skip the step and its reduction. Reduced first, an
    overflow reaches every rank, and all skip the step and keep the same scale.
    """
    original = LossScaleOptimizer.__init__

    @functools.wraps(original)
    def init(self: Any, inner_optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(inner := inner_optimizer, _Distributed):
            original(self, inner, *args, **kwargs)
            return
        original(self, inner._plain(), *args, **kwargs)
        cls = _class_for(_sharing_state(self, type(self)), inner._reducer, inner._accumulator)
        object.__setattr__(self, "__class__", cls)

    LossScaleOptimizer.__init__ = init


def distribute(
    optimizer: Any,
    *,
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    local_layers: Any = None,
    **without_effect: Any,
) -> Any:
    """Takes the arguments of each of Horovod's wrappers, which order them in different ways.

    The name, the devices, `use_locking` and the groups have no effect: a step's gradients always
    travel as one group.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise ValueError(
            f"DistributedOptimizer takes a Keras 3 optimizer, not {kind.__module__}."
            f"{kind.__name__}. Use one from keras.optimizers; those of TensorFlow 1 and of "
            "Keras 2 are not supported."
        )
    options = Options(
        op=op,
        compression=compression,
        backward_passes_per_step=backward_passes_per_step,
        process_set=process_set,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
    )
    reducer, passes = Reducer(bridge(), options, scale_local_gradients), backward_passes_per_step
    for variable in (*local_variables(optimizer), *weights_of(local_layers)):
        reducer.keep_local(variable)
    accumulator = (
        Accumulator(bridge(), passes, average_aggregated_gradients) if passes > 1 else None
    )
    _reduce_before_loss_scaling()
    plain = optimizer._plain() if isinstance(optimizer, _Distributed) else optimizer
    return _sharing_state(plain, _class_for(plain, reducer, accumulator))


def weights_of(local_layers: Any) -> list[Any]:
    layers = [] if local_layers is None else keras.tree.flatten(local_layers)
    for layer in layers:
        if not isinstance(layer, keras.layers.Layer):
            raise ValueError(f"local_layers takes Keras layers, not {type(layer).__name__}.")
        if not layer.built:
            raise ValueError(
                f'The local layer "{layer.name}" has no weights yet, so they would be shared. '
                "Build the model first."
            )
    return [weight for layer in layers for weight in layer.weights]


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved model, and wrap its optimizer, state and all, in a `DistributedOptimizer`."""
    if legacy_opts:
        raise ValueError("load_model: Keras 3 has no legacy optimizers. Leave legacy_opts out.")
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        model.optimizer = distribute(model.optimizer, compression=compression)
    return model
