"""Copies variables from one rank to the others."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from horovod._keras.backend import bridge
from horovod._keras.gradients import label
from horovod._keras.optimizer import build, local_variables
from roundel import allgather_object


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer, and any others that the model holds, as a GAN does."""
    fields = sorted(vars(model).items())
    return [value for _, value in fields if isinstance(value, keras.optimizers.Optimizer)]


def _replicated(model: Any, optimizers: Sequence[Any], local: Iterable[Any]) -> list[Any]:
    """Seeds are not among the weights, so each rank keeps its own dropout."""
    identity = bridge().identity
    local = [*local, *(v for optimizer in optimizers for v in local_variables(optimizer))]
    skipped = set(map(identity, local))
    # Nothing but its name ties an optimizer's slot to its variable.
    prefixes = tuple(getattr(v, "path", v.name).replace("/", "_") + "_" for v in local)
    slots = [v for o in optimizers for v in o.variables if not v.name.startswith(prefixes)]
    return [v for v in (*model.weights, *slots) if identity(v) not in skipped]


def broadcast_model(
    model: Any, optimizers: Sequence[Any], root: int, local: Iterable[Any] = ()
) -> bool:
    """Give every rank the root's weights and optimizer state, making slots where they are missing.

    Returns False on every rank, having sent nothing, if some rank's model is not built.
    """
    bridge().wait_for_graphs()
    position = {bridge().identity(weight): i for i, weight in enumerate(model.weights)}
    trained = [
        [position.get(bridge().identity(v)) for v in o._trainable_variables] if o.built else None
        for o in optimizers
    ]
    reports = allgather_object((model.built, trained))
    if not all(built for built, _ in reports):
        return False
    for _, theirs in reports:
        for optimizer, indices in zip(optimizers, theirs, strict=False):
            # A model of another size is reported by the broadcast.
            if indices and all(i in range(len(position)) for i in indices):
                weights = model.weights
                build(optimizer, [weights[i] for i in indices])

    variables = _replicated(model, optimizers, local)
    # A slot's name holds its layer's number, which ranks need not share.
    labels = [
        label(i, v if bridge().identity(v) in position else None) for i, v in enumerate(variables)
    ]
    values = bridge().broadcast([*map(bridge().value_of, variables)], root, labels=tuple(labels))
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return True


def broadcast_global_variables(root_rank: int) -> None:
    """Refused: only TensorFlow 1 kept a list of all variables."""
    raise RuntimeError(
        "broadcast_global_variables() needs a TensorFlow 1 session, which is not supported. Pass "
        "callbacks.BroadcastGlobalVariablesCallback(0) to fit(), or call "
        "horovod.tensorflow.broadcast_variables(model.variables, 0)."
    )
