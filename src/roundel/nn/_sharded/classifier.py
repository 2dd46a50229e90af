"""A last layer whose classes are divided among ranks, behind a data-parallel backbone."""

import math
import operator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._kernels.softmax import plain as softmax
from roundel._kernels.softmax.objective import Objective, capped
from roundel._transport.tensor_list import even_counts
from roundel.nn._sharded import batches, exchange, row_loss, seeded
from roundel.nn._sharded.batches import NO_INDICES, Header, Indices
from roundel.nn._sharded.layer import ShardedLayer
from roundel.nn._sharded.layout import Spread
from roundel.nn._sharded.loss import CrossEntropy, Logits, LossInputs, Margin, class_norms


class ShardedClassifier(ShardedLayer):
    """A linear layer and its cross-entropy loss, of which each rank holds a slice of the classes.

    Every rank must build it and call it, each with its own batch.

    Args:
        in_features: As for `nn.Linear`, and so are `bias`, `device` and `dtype`.
        num_classes: The classes of the whole layer.
        label_smoothing: As in `torch.nn.functional.cross_entropy`, and so is `ignore_index`.
        softcap: Replace each logit by `softcap * tanh(logit / softcap)`, as Gemma 2 does.
        z_loss: Add this multiple of the square of `logsumexp(logits)` to each row's loss.
        cosface: A margin taken from the target's cosine. With either margin, even one of 0,
            features and class weights are normalised and logits are `scale` times their cosine.
        arcface: A margin in radians, added to the target's angle.
        sample_rate: In training mode, use the global batch's classes and this share of the rest.
        recompute: With True, the backward pass computes the logits again. That takes four matrix
            products, and rounds each gradient once. With False, the forward pass forms the
            gradients, which takes three. By default the layer chooses by its shape and device.
        process_set: The ranks that share one copy of the layer: all of them, "host" for those of
            each host, or one's own set among equal sets that divide the job.

    Raises:
        ValueError: If an option is out of range, or two options cannot be combined.

    Example:
        >>> head = roundel.nn.ShardedClassifier(768, 50_000, z_loss=1e-4)
        >>> head(torch.randn(32, 768), torch.randint(50_000, (32,))).backward()
    """

    _dim = 0
    # Layers that release 0.1 pickled lack these options.
    softcap: float | None = None
    z_loss = 0.0
    recompute: bool | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        softcap: float | None = None,
        z_loss: float = 0.0,
        cosface: float | None = None,
        arcface: float | None = None,
        scale: float = 64.0,
        sample_rate: float = 1.0,
        recompute: bool | None = None,
        process_set: Spread = global_process_set,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.num_classes = num_classes
        self.label_smoothing, self.ignore_index = label_smoothing, operator.index(ignore_index)
        self.cosface, self.arcface, self.scale = cosface, arcface, scale
        self.softcap, self.z_loss = softcap, z_loss
        self.sample_rate, self.recompute = sample_rate, recompute
        self._check_options(bias)
        super().__init__(in_features, num_classes, bias, process_set, device, dtype)

    def _check_options(self, bias: bool) -> None:
        for name, valid, wanted in [
            ("label_smoothing", 0 <= self.label_smoothing <= 1, "from 0 to 1"),
            ("softcap", self.softcap is None or 0 < self.softcap < math.inf, "positive and finite"),
            ("z_loss", 0 <= self.z_loss <= 1, "from 0 to 1"),
            ("recompute", self.recompute in (None, False, True), "True, False or None"),
            ("cosface", 0 <= (self.cosface or 0) <= 2, "from 0 to 2"),
            ("arcface", 0 <= (self.arcface or 0) <= math.pi / 2, "in radians, from 0 to pi/2"),
            ("scale", 0 < self.scale < math.inf, "positive and finite"),
            ("sample_rate", 0 < self.sample_rate <= 1, "above 0 and at most 1"),
        ]:
            if not valid:
                value = getattr(self, name)
                raise ValueError(f"ShardedClassifier: {name} must be {wanted}, not {value}.")
        if bias and self._margin:
            raise ValueError(
                "ShardedClassifier: cosface and arcface compare directions, which leaves no place "
                "for a bias. Build the layer, or its nn.Linear, with bias=False."
            )
        if self.softcap is not None and self._margin:
            raise ValueError(
                "ShardedClassifier: softcap cannot be combined with cosface or arcface, whose "
                "logits are bounded by scale."
            )
        if self.recompute is False and (self._margin or self.sample_rate < 1):
            raise ValueError(
                "ShardedClassifier: recompute=False cannot be combined with cosface, arcface or "
                "sample_rate. Leave recompute out."
            )

    @property
    def _objective(self) -> Objective:
        softcap = None if self.softcap is None else float(self.softcap)
        return Objective(float(self.label_smoothing), float(self.z_loss), softcap)

    @property
    def _margin(self) -> Margin | None:
        if self.cosface is None and self.arcface is None:
            return None
        return Margin(float(self.scale), float(self.cosface or 0), float(self.arcface or 0))

    @eager
    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of all ranks' batches, the same on every rank.

        `features` is [..., in_features] and `labels` is [...]. Batches may be unequal or empty.
        Every rank must call `backward()`, or none.

        Raises:
            ValueError: On every rank, if one has a label out of range or tensors that do not fit.
            MismatchError: On every rank, if their options differ.
        """
        return self._loss(features, labels, self.ignore_index, None)

    def _loss(
        self, features: Tensor, labels: Tensor, ignore_index: int, divisor: float | None
    ) -> Tensor:
        """The sum of the rows' losses over `divisor`, which by default is their number."""
        layout, margin, objective = self._layout, self._margin, self._objective
        layout.require_current(self._label)
        self._check_options(self.bias is not None)  # A schedule may have changed them.
        rate = float(self.sample_rate if self.training else 1)
        own, header = NO_INDICES, Header()
        fault = self._shape_fault() or batches.fault_in_features(features, self.weight)
        if not (fault := fault or batches.fault_in_labels(labels, features)):
            features = features.reshape(labels.numel(), self.in_features)
            fetched = batches.fetch(labels)
            # The GPU computes these while the host checks the labels.
            normalized = self._normalized(features)
            norms = class_norms(self.weight) if margin and rate == 1 else None
            own = fetched()
            if not (kept := own != ignore_index).all():
                rows = torch.from_numpy(kept.nonzero()[0]).to(features.device, non_blocking=True)
                own, normalized = own[kept], self._normalized(features[rows])
            or_else = f", or are ignore_index ({ignore_index})"
            fault = batches.fault_in_range("label", own, self.num_classes, or_else)
            seed = seeded.draw_seed() if rate < 1 else 0
            header = Header(_wants_gradient(features), self._recomputes(), seed)
        options = (
            f"smoothing {objective.smoothing}, z_loss {objective.z_loss}, "
            f"softcap {objective.softcap}, {margin}, sample rate {rate}"
        )
        if divisor is not None:
            options += f", num_items_in_batch {divisor} (which must count all ranks' labels)"
        headers, all_labels = self._gather(
            "labels", global_process_set, fault, options, header, own
        )

        shard, weight, bias = self.shard, self.weight, self.bias
        local = np.concatenate([all_labels[r] for r in layout.shards.ranks or ()]) - shard.start
        local[(local < 0) | (local >= len(shard))] = -1
        targets = torch.from_numpy(local).to(weight.device, non_blocking=True)
        if rate < 1:
            present = torch.from_numpy(np.concatenate(all_labels))
            chosen = self._sample(present, headers[0].seed, rate)
            targets = torch.searchsorted(chosen, targets).where(targets >= 0, -1)
            weight = weight.index_select(0, chosen)  # type: ignore[assignment]
            bias = None if bias is None else bias.index_select(0, chosen)  # type: ignore[assignment]
        wants_features = any(header.wants_features for header in headers)
        inputs = LossInputs(
            name=self._label,
            layout=layout,
            dtype=self._operand_dtype(),
            targets=targets,
            classes=self.num_classes,
            divisor=sum(map(len, all_labels)) if divisor is None else divisor,
            wanted=(wants_features, _wants_gradient(weight), _wants_gradient(bias)),
            objective=objective,
            margin=margin,
            norms=norms,
        )
        # The two ways run different collectives, and ranks with different GPUs may choose apart.
        recomputes = not len(targets) or any(header.recomputes for header in headers)
        function = CrossEntropy if recomputes else row_loss.RowCrossEntropy
        return function.apply(normalized, weight, bias, inputs)

    def _recomputes(self) -> bool:
        """Whether this rank would take the way with four products."""
        if self._margin or self.sample_rate < 1 or not len(self.shard):
            return True
        if self.recompute is not None:
            return self.recompute
        return not row_loss.is_quicker(self.weight, self._operand_dtype(), self.softcap)

    @eager
    def logits(self, features: Tensor) -> Tensor:
        """The logits of this rank's rows for all classes, with the soft cap and without margins.

        All ranks that share the layer must call this, and batches may be unequal or empty. It is
        meant for inference, since the logits are held whole. Gradients do flow through it, if
        all of those ranks call `backward()`.

        Args:
            features: A tensor of shape (..., in_features).

        Returns:
            A tensor of shape (..., num_classes), in the dtype that `nn.Linear` would give.

        Raises:
            ValueError: On all of those ranks, if one has features that do not fit.
        """
        return capped(self._uncapped_logits(features), self.softcap)

    def _uncapped_logits(self, features: Tensor) -> Tensor:
        shards, weight, name = self._layout.shards, self.weight, f"{self._label} logits"
        flat, rows, wanted = self._begin_inference("logits", features)
        if wanted and not flat.requires_grad:  # This rank must take part in the backward pass too.
            flat = flat.detach().requires_grad_()
        if margin := self._margin:
            weight = margin.scale * functional.normalize(weight)  # type: ignore[assignment]
        flat = exchange.share_rows(flat.to(weight.dtype), rows, shards, f"{name} features")
        part = functional.linear(flat, weight, self.bias)
        held = even_counts(self.num_classes, self._layout.size)
        logits = exchange.return_columns(part, rows, held, shards, name)
        return logits.view(*features.shape[:-1], self.num_classes)

    @eager
    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> torch.return_types.topk:
        """The `k` largest of `logits(features)` in each row, and their classes.

        All ranks that share the layer must call this. Only candidates travel, never all logits.
        """
        shards, margin, name = self._layout.shards, self._margin, f"{self._label} topk"
        fault = None
        if not 1 <= operator.index(k) <= self.num_classes:
            fault = f"k is {k}, and must be from 1 to {self.num_classes}."
        flat, rows, _ = self._begin_inference("topk", features, fault, f"k={k}")
        flat, _ = exchange.gather(flat.to(self._operand_dtype()), shards, f"{name} features")
        logits = Logits(flat, self.weight, self.bias, margin.scale if margin else None)
        widths = [min(k, held) for held in even_counts(self.num_classes, self._layout.size)]
        width = widths[self._layout.position]
        values, classes = (
            exchange.return_columns(part.reshape(len(flat), width), rows, widths, shards, name)
            for part in self._best(logits, width)
        )
        values, classes = _largest(values, classes, k)
        shape = *features.shape[:-1], k
        return torch.return_types.topk(
            (capped(values, self.softcap).view(shape), classes.view(shape))
        )

    def _begin_inference(
        self, what: str, features: Tensor, fault: str | None = None, options: str = ""
    ) -> tuple[Tensor, list[int], bool]:
        """The features as a matrix, each rank's count of rows, and whether any needs a gradient."""
        self._layout.require_current(self._label)
        fault = fault or self._shape_fault() or batches.fault_in_features(features, self.weight)
        header = Header()
        if not fault:
            features = self._normalized(features.reshape(-1, self.in_features))
            header = Header(_wants_gradient(features), rows=len(features))
        headers, _ = self._gather(what, self._layout.shards, fault, options, header, NO_INDICES)
        return features, [h.rows for h in headers], any(h.wants_features for h in headers)

    def _best(self, logits: Logits, k: int) -> tuple[Tensor, Tensor]:
        """Each row's largest logits in this shard, at most `k`, and their classes."""
        features = logits.features
        values = features.new_empty(len(features), 0, dtype=logits.wide)
        classes = values.long()
        for _, block in logits.blocks(max(softmax.block_classes(features), k), classes):
            found = softmax.logits(block).topk(min(k, len(block.weight)), sorted=False)
            values = torch.cat([values, found.values], 1)
            classes = torch.cat([classes, found.indices + (self.shard.start + block.first)], 1)
            values, classes = _largest(values, classes, min(k, values.shape[1]))
        return values, classes

    def _gather(
        self,
        what: str,
        process_set: ProcessSet,
        fault: str | None,
        options: str,
        header: Header,
        labels: Indices,
    ) -> tuple[list[Header], list[Indices]]:
        context: dict[str, int | str] = {"the options": options}
        context["the operands' dtype"] = str(self._operand_dtype())
        name = f"ShardedClassifier {what}"
        return batches.gather(self._label, name, process_set, fault, header, labels, context)

    def _operand_dtype(self) -> torch.dtype:
        dtype = self.weight.dtype
        if not self.weight.is_cuda:
            return softmax.wide(dtype)  # The CPU has no 16-bit product with a float32 result.
        if torch.is_autocast_enabled("cuda") and dtype != torch.float64:
            return torch.get_autocast_dtype("cuda")
        return dtype

    def _normalized(self, features: Tensor) -> Tensor:
        if not self._margin:
            return features
        return functional.normalize(features.to(softmax.wide(self.weight.dtype)), dim=1)

    def _sample(self, labels: Tensor, seed: int, rate: float) -> Tensor:
        """The rows of this shard that take part, which do not depend on the number of ranks."""
        shard = self.shard
        draws = self.weight.new_empty(len(shard), dtype=torch.float32)
        seeded.fill_uniform(draws[:, None], seed, 1, shard, range(1), 0, 1)
        draws[labels[(labels >= shard.start) & (labels < shard.stop)] - shard.start] = 0
        return (draws < rate).nonzero()[:, 0]


def _wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _largest(values: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, order = values.topk(k)
    return values, classes.gather(1, order)
