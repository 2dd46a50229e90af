"""Makes a Keras optimizer reduce its gradients before it does anything else with them."""

import os
from collections.abc import Iterable
from typing import Any

from horovod._keras import versions
from horovod._keras.gradients import reducer_for
from horovod._keras.wrapper import local_variables, wrap
from roundel import Compression


def distribute(optimizer: Any, *, local_layers: Any = None, **arguments: Any) -> Any:
    """Takes the arguments of each of Horovod's wrappers, which order them in different ways."""
    version = versions.of(optimizer)
    if not isinstance(optimizer, version.optimizer_types):
        kind = type(optimizer)
        raise ValueError(
            f"DistributedOptimizer takes a Keras optimizer, not {kind.__module__}."
            f"{kind.__name__}. Use one from keras.optimizers."
        )
    reducer = reducer_for(version.bridge, **arguments)
    for variable in (*local_variables(optimizer), *weights_of(local_layers)):
        reducer.keep_local(variable)
    return wrap(version, optimizer, reducer)


def weights_of(local_layers: Any) -> list[Any]:
    """The weights of a layer, or of a list or a dictionary of layers."""
    weights = []
    for layer in flattened([] if local_layers is None else local_layers):
        if not isinstance(layer, versions.of(layer).keras.layers.Layer):
            raise ValueError(f"local_layers takes Keras layers, not {type(layer).__name__}.")
        if not layer.built:
            raise ValueError(
                f'The local layer "{layer.name}" has no weights yet, so they would be shared. '
                "Build the model first."
            )
        weights += layer.weights
    return weights


def flattened(nest: Any) -> list[Any]:
    """The leaves of nested lists, tuples and dictionaries. Keras 3.0 has no such function."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [leaf for part in nest for leaf in flattened(part)]
    return [nest]


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved model, and wrap its optimizer, state and all, in a `DistributedOptimizer`.

    It does not communicate, so one rank alone may call it.

    Args:
        filepath: Anything that `keras.models.load_model` opens.
        custom_optimizers: The classes of optimizers that are not Keras's own.
        custom_objects: As in `keras.models.load_model`.
        compression: As in `DistributedOptimizer`.
        legacy_opts: Has no effect, since a file says which kind of optimizer it holds.
    """
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | (custom_objects or {})
    model = versions.default.keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        model.optimizer = distribute(model.optimizer, compression=compression)
        versions.default.allow_collectives(model)
    return model
