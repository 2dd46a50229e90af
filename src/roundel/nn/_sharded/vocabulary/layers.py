"""The sharded layers that stand in for a model's embedding and head, and the calls around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from roundel._collectives.verbs.forms import eager
from roundel._errors import RoundelError
from roundel.nn._sharded import exchange
from roundel.nn._sharded.classifier import ShardedClassifier
from roundel.nn._sharded.embedding import ShardedEmbedding

# What a model gets in the place of its loss. If it returns anything else, it has changed the loss.
PLACEHOLDER = 1.0


class VocabularyEmbedding(ShardedEmbedding):
    """Passes the rows that arrive through the model's own embedding, which may scale them."""

    original: nn.Embedding  # It has no weight and no padding_idx meanwhile.

    def _look_up(self, places: Tensor, rows: Tensor) -> Tensor:
        return look_up(self.original, places, rows)

    def no_input(self) -> Tensor:
        return torch.empty(0, dtype=torch.long)


def look_up(embedding: nn.Embedding, places: Tensor, rows: Tensor) -> Tensor:
    return torch.func.functional_call(embedding, {"weight": rows}, (places,))


@dataclass
class _Call:
    """What one forward pass with labels hands to the head and to the loss function."""

    features: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)


class VocabularyHead(ShardedClassifier):
    """Is called as the model's `nn.Linear` was. The model applies its own factor and soft cap."""

    logit_factor = 1.0
    call: _Call | None = None

    @eager
    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        if self.call is None:
            return self._uncapped_logits(features)
        self.call.features = features
        return features.new_empty(*features.shape[:-1], 0)

    def no_input(self) -> Tensor:
        return self.weight.new_empty(0, self.in_features)

    @eager
    def causal_loss(
        self,
        features: Tensor,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        ignore_index: int = -100,
        num_items_in_batch: Tensor | float | None = None,
        **_: Any,
    ) -> Tensor:
        """Each position predicts the next label. The arguments are those of `transformers`."""
        if shift_labels is None:
            shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if self.logit_factor != 1:
            features = features * self.logit_factor
        divisor = None if num_items_in_batch is None else float(num_items_in_batch)
        return self._loss(features, shift_labels, ignore_index, divisor)


def loss_function(
    head: VocabularyHead,
    original: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Replaces the model's. It only notes the arguments, and `forward` computes the loss."""
    if head.call is None:  # A user is calling it, with whole logits.
        return original(logits, labels, *args, **kwargs)
    head.call.arguments = kwargs | {"labels": labels}
    return torch.tensor(PLACEHOLDER, device="cpu")


def forward(
    head: VocabularyHead,
    names: Sequence[str],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Replaces the model's. `names` are those of the parameters of the `original`."""
    if DistributedDataParallel._active_ddp_module is not None and head._layout.size > 1:
        raise RoundelError(
            "DistributedDataParallel treats the shards of a vocabulary as copies of each other. "
            "Load the model again, and train it with roundel.DistributedOptimizer instead."
        )
    labels = kwargs.get("labels", dict(zip(names, args, strict=False)).get("labels"))
    if labels is None:
        return original(*args, **kwargs)
    # The head checks labels on the host. To fetch them later would wait for the whole backbone.
    on_host = labels.cpu()
    head.call = call = _Call()
    try:
        output = original(*args, **kwargs)
    finally:
        head.call = None
    if output[0].item() != PLACEHOLDER:
        raise ValueError(
            "This call makes the model add a term of its own to the loss, as output_router_logits "
            "does. A model with a sharded vocabulary supports only the cross-entropy."
        )
    if call.arguments["labels"] is labels:
        call.arguments["labels"] = on_host
    loss = head.causal_loss(call.features, **call.arguments)
    if isinstance(output, tuple):
        return loss, None, *output[2:]
    return type(output)(**{**output, "loss": loss, "logits": None})


def generate(
    layers: Sequence[VocabularyEmbedding | VocabularyHead],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Replaces the model's. A rank that has finished serves its shards until all have."""
    shards, finished = layers[0]._layout.shards, -1

    @eager
    def wait_for(wanted: int) -> None:
        """Take part, with no rows, in the other ranks' calls until it is that layer's turn."""
        own = torch.tensor(wanted, device="cpu")
        while (turn := int(exchange.reduce(own, "max", shards, "generate()"))) != wanted:
            layers[turn].forward(layers[turn].no_input())

    hooks = [
        layer.register_forward_pre_hook(lambda *_, number=number: wait_for(number))  # type: ignore[misc]
        for number, layer in enumerate(layers)
    ]
    try:
        result = original(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    with torch.no_grad():
        wait_for(finished)
    return result
