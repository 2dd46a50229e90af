"""Copies a model's variables from one rank to the others."""

from collections.abc import Iterable, Sequence
from typing import Any

from horovod._keras import versions
from horovod._keras.gradients import label
from horovod._keras.optimizer import flattened
from horovod._keras.wrapper import local_variables
from roundel import MismatchError, allgather_object


def optimizers_of(model: Any, also: Any = None) -> list[Any]:
    """The compiled optimizer, any others that the model holds, as a GAN does, and `also`."""
    fields = sorted(vars(model).items())
    # Keras's private lists repeat the attributes, in an order that ranks need not share.
    held = [[value] if name.startswith("_") else flattened(value) for name, value in fields]
    types = versions.of(model).optimizer_types
    found = [x for group in (*held, flattened(also)) for x in group if isinstance(x, types)]
    return list({id(vars(optimizer)): optimizer for optimizer in found}.values())


def broadcast_model(
    model: Any, optimizers: Sequence[Any], root: int, local: Iterable[Any] = (), early: bool = False
) -> None:
    """Give every rank the root's weights and optimizer state, making slots where they are missing.

    Seeds are not among the weights, so each rank keeps its own dropout. A call is `early` if the
    first step may yet make variables. It then leaves out what only some of the ranks have.
    """
    version = versions.of(model)
    version.bridge.wait_for_graphs()
    weights = version.weights(model)
    reports = allgather_object((len(weights), [version.trained(o, weights) for o in optimizers]))
    if early and len({count for count, _ in reports}) > 1:
        return
    local = [*local, *(v for optimizer in optimizers for v in local_variables(optimizer))]
    skipped = set(map(version.bridge.identity, local))
    variables = [v for v in weights if version.bridge.identity(v) not in skipped]
    labels = [label(i, variable) for i, variable in enumerate(variables)]
    for optimizer, *trained in zip(optimizers, *(lists for _, lists in reports), strict=False):
        longest = max(trained, key=len)
        if None in longest and any(len(theirs) < len(longest) for theirs in trained):
            if early:
                continue
            raise MismatchError(_unbuilt_message(trained))
        # A model of another size is reported by the broadcast.
        if longest and all(i in range(len(weights)) for i in longest):
            version.build(optimizer, [weights[i] for i in longest])
        variables += version.state(optimizer, without=local)
    # A slot's name holds its layer's number, which ranks need not share.
    labels += [label(i, None) for i in range(len(labels), len(variables))]
    if variables:
        values = version.broadcast(version.values_of(variables), root, labels=tuple(labels))
        version.assign(variables, values)


def _unbuilt_message(trained: Sequence[Sequence[Any]]) -> str:
    counts = [len(theirs) for theirs in trained]
    return (
        f"An optimizer's state cannot be broadcast: rank {counts.index(max(counts))} has built it "
        f"for {max(counts)} variables, some of them outside the model, and rank "
        f"{counts.index(min(counts))} for {min(counts)}. On every rank, call "
        "optimizer.build(variables) or take a step first."
    )


def broadcast_global_variables(root_rank: int) -> None:
    """Give every rank the root's values of all variables, when Keras 2 runs in a session.

    Every rank must call this.

    Args:
        root_rank: The rank whose values are copied.

    Raises:
        RuntimeError: Under eager execution, which keeps no list of all variables.
    """
    version = versions.default
    if not (variables := version.global_variables()):
        raise RuntimeError(
            "broadcast_global_variables() needs a TensorFlow 1 graph with variables in it. Pass "
            "callbacks.BroadcastGlobalVariablesCallback(0) to fit(), or call "
            "horovod.tensorflow.broadcast_variables(model.variables, 0)."
        )
    version.assign(variables, version.broadcast(version.values_of(variables), root_rank))
