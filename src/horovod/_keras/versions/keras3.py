"""Keras 3, on TensorFlow, JAX or PyTorch."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from horovod._keras.bridge import Bridge
from horovod._keras.versions.base import Version, inner
from horovod._keras.wrapper import Distributed


def _trained(optimizer: Any) -> list[Any]:
    return list(inner(optimizer)._trainable_variables)


class _Distributed(Distributed):
    """Keras 3 optimizers compute no gradients, so they are reduced when they are applied."""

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
        variables = list(trainable_variables) if given else _trained(plain)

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
            _trained(plain),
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
        reduced, due = self._reducer.collect(gradients, variables, values)
        return self._when_due(due, variables, lambda: update(reduced), skip)


class Keras3(Version):
    mixin = _Distributed

    def __init__(self, keras: Any) -> None:
        super().__init__(keras)
        self.optimizer_types = (keras.optimizers.Optimizer,)
        self.loss_scale_types = (keras.optimizers.LossScaleOptimizer,)
        self._backend = keras.backend.backend()
        if self._backend == "tensorflow":
            _read_auto_as_no_xla(keras.Model)

    @functools.cached_property
    def bridge(self) -> Bridge:
        if self._backend == "tensorflow":
            from horovod.tensorflow._bridge import TensorFlowBridge

            return TensorFlowBridge()
        if self._backend == "jax":
            from horovod._keras.jax_bridge import JaxBridge

            return JaxBridge()
        if self._backend == "torch":
            return Bridge()
        raise RuntimeError(
            f'Keras cannot train on "{self._backend}". Set KERAS_BACKEND to tensorflow, jax or '
            "torch."
        )

    def to_tensor(self, value: Any) -> Any:
        return self.keras.ops.convert_to_tensor(value)

    def to_numpy(self, value: Any) -> Any:
        return self.keras.ops.convert_to_numpy(value).copy()

    def weights(self, model: Any) -> list[Any]:
        # During fit(), JAX keeps the values outside the variables. Keras has renamed this method.
        for name in ("state_sync", "jax_state_sync"):
            getattr(model, name, lambda: None)()
        return super().weights(model)

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        if not optimizer.built:
            with self.keras.name_scope(optimizer.name):
                optimizer.build(variables)
            optimizer.built = True

    def trained(self, optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
        position = {self.bridge.identity(weight): i for i, weight in enumerate(weights)}
        return [position.get(self.bridge.identity(v)) for v in _trained(optimizer)]

    def state(self, optimizer: Any, without: Sequence[Any] = ()) -> list[Any]:
        # Nothing but its name ties a slot to its weight.
        prefixes = tuple(getattr(v, "path", v.name).replace("/", "_") + "_" for v in without)
        return [v for v in optimizer.variables if not v.name.startswith(prefixes)]

    def initial_state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        twin = type(optimizer).from_config(optimizer.get_config())
        self.build(twin, _trained(optimizer))
        return self.values_of(twin.variables)

    def public_names(self, cls: type) -> dict[str, Any]:
        builtin = getattr(self.keras.optimizers, cls.__name__, None) is cls
        return {"__module__": "keras.optimizers" if builtin else cls.__module__}

    def allow_collectives(self, model: Any) -> None:
        if self._backend == "tensorflow":
            model.jit_compile = False  # The file does not say whether True came from "auto".


def _read_auto_as_no_xla(model_class: Any) -> None:
    """Make `compile(jit_compile="auto")` leave XLA off, as Keras does under `tf.distribute`.

    On a host with a GPU it would turn XLA on, which cannot compile a collective. That holds for
    every model, since a collective may be in its own `train_step`, a layer, a loss or a metric.
    """
    # Keras drops a saved optimizer if a subclass overrides `compile`, so this must not.
    owner = next(cls for cls in model_class.__mro__ if "compile" in vars(cls))
    original = owner.compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("jit_compile", "auto") == "auto":
            call.arguments["jit_compile"] = False
        return original(*call.args, **call.kwargs)

    owner.compile = compile
