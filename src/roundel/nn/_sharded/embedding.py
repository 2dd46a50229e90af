"""An embedding whose rows are divided among ranks, as the classifier's classes are."""

import operator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from roundel._collectives.process_set import global_process_set
from roundel._collectives.verbs.forms import eager
from roundel.nn._sharded import batches, exchange, seeded
from roundel.nn._sharded.layer import ShardedLayer, is_plain
from roundel.nn._sharded.layout import Spread


class ShardedEmbedding(ShardedLayer):
    """An `nn.Embedding` of which each rank holds a slice of the rows.

    Every rank must build it. All ranks that share it must call it together, each with its own ids.
    It is divided as `ShardedClassifier` is, so the two can share one weight.

    Args:
        num_embeddings: The rows of the whole table. `embedding_dim`, `padding_idx`, `device` and
            `dtype` are as for `nn.Embedding` too.
        process_set: The ranks that share one copy of the layer, as for `ShardedClassifier`.

    Raises:
        ValueError: If `padding_idx` is out of range; in a call, on all those ranks, if an id is.

    Example:
        >>> embedding = roundel.nn.ShardedEmbedding(50_000, 768)
        >>> head = roundel.nn.ShardedClassifier(768, 50_000)
        >>> embedding.weight = head.weight
    """

    _dim = 0

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        process_set: Spread = global_process_set,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        if padding_idx is not None:
            if not -num_embeddings <= operator.index(padding_idx) < num_embeddings:
                raise ValueError(f"{self._label}: padding_idx {padding_idx} is out of range.")
            padding_idx %= num_embeddings
        self.padding_idx = padding_idx
        super().__init__(embedding_dim, num_embeddings, False, process_set, device, dtype)

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, **options: Any) -> Self:
        """A layer with the weight and `padding_idx` of rank 0's `embedding`.

        Every rank must call this.

        Args:
            embedding: The dense layer, which is left as it is.
            **options: The constructor's keyword arguments.

        Raises:
            TypeError: If `embedding` is not an `nn.Embedding`, or has a `forward` of its own.
            ValueError: If it uses `max_norm`, `scale_grad_by_freq` or `sparse`.
        """
        if not is_plain(embedding, nn.Embedding):
            raise TypeError(
                "from_embedding takes an nn.Embedding that has no forward() of its own, not "
                f"{type(embedding).__name__}. For a Hugging Face model, use shard_vocabulary()."
            )
        if option := unsupported_option(embedding):
            raise ValueError(f"from_embedding: ShardedEmbedding does not support {option}.")
        sizes = embedding.num_embeddings, embedding.embedding_dim
        options = {"padding_idx": embedding.padding_idx} | options
        return cls._from_dense(embedding, "from_embedding", sizes, options)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """Raises TypeError. An embedding is made by `from_embedding`."""
        raise TypeError("A ShardedEmbedding is made by from_embedding(), not by from_linear().")

    def to_embedding(self) -> nn.Embedding:
        """An `nn.Embedding` with a copy of the whole weight.

        All ranks that share the layer must call this, and each gets the whole.
        """
        sizes = self.num_embeddings, self.embedding_dim
        return self._filled(nn.Embedding(*sizes, self.padding_idx, device="meta"))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw from `nn.Embedding`'s distribution. A seed gives the same on any number of ranks."""
        if self.weight.is_meta:
            return
        width = self.embedding_dim
        seeded.fill(
            self.weight, seeded.draw_seed(), width, self.shard, range(width), Tensor.normal_
        )
        if self._own_padding is not None:
            self.weight[self._own_padding] = 0

    @eager
    def forward(self, input: Tensor) -> Tensor:
        """The rows of this rank's ids, with the shape (*input.shape, embedding_dim).

        Batches may be unequal or empty. All ranks that share the layer must call `backward()`
        through the result, or none.

        Raises:
            ValueError: On all of those ranks, if one has an id that is out of range.
        """
        layout, device = self._layout, self.weight.device
        layout.require_current(self._label)
        distinct = places = batches.NO_INDICES
        if not (fault := self._shape_fault() or batches.fault_in_integers("ids", input)):
            # A row travels once to each rank that needs it, however often its id occurs there.
            distinct, places = np.unique(batches.fetch(input)(), return_inverse=True)
            fault = batches.fault_in_range("id", distinct, self.num_embeddings)
        context: dict[str, int | str] = {"the dtype": str(self.weight.dtype)}
        _, asked = batches.gather(
            self._label,
            "ShardedEmbedding ids",
            layout.shards,
            fault,
            batches.Header(),
            distinct,
            context,
        )
        shard = self.shard
        served = [ids[(ids >= shard.start) & (ids < shard.stop)] - shard.start for ids in asked]
        own = torch.from_numpy(np.concatenate(served)).to(device, non_blocking=True)
        rows = functional.embedding(own, self.weight, self._own_padding)
        # They arrive in the order of the shards, which is the order of the sorted ids.
        rows = exchange.deliver(rows, list(map(len, served)), layout.shards, f"{self._label} rows")
        where = torch.from_numpy(places).view(input.shape).to(device, non_blocking=True)
        return self._look_up(where, rows)

    def _look_up(self, places: Tensor, rows: Tensor) -> Tensor:
        return functional.embedding(places, rows)

    @property
    def _own_padding(self) -> int | None:
        """The padding's row in this rank's shard, if it is there."""
        if self.padding_idx is None or self.padding_idx not in self.shard:
            return None
        return self.padding_idx - self.shard.start

    @property
    def _label(self) -> str:
        return f"ShardedEmbedding({self.num_embeddings}, {self.embedding_dim})"

    def extra_repr(self) -> str:
        sizes, shard = f"{self.num_embeddings}, {self.embedding_dim}", self.shard
        return f"{sizes}, padding_idx={self.padding_idx}, shard={shard.start}:{shard.stop}"


def unsupported_option(embedding: nn.Embedding) -> str | None:
    used = (x for x in ("max_norm", "scale_grad_by_freq", "sparse") if getattr(embedding, x))
    return next(used, None)
