"""A last layer whose classes are divided among ranks, behind a data-parallel backbone."""

import math
import operator
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import by_rank
from roundel._kernels.softmax import plain as softmax
from roundel._transport.tensor_list import even_counts
from roundel.nn._sharded import exchange, seeded
from roundel.nn._sharded.layer import ShardedLayer
from roundel.nn._sharded.layout import Spread
from roundel.nn._sharded.loss import CrossEntropy, Logits, LossInputs, Margin, class_norms

# Labels are checked in NumPy, whose calls are quicker than PyTorch's, because the GPU waits.
Labels = NDArray[np.int64]
_NO_LABELS: Labels = np.empty(0, np.int64)


class _Header(NamedTuple):
    """What each rank sends ahead of its labels."""

    faulty: int
    wants_features: int = 0
    seed: int = 0


class ShardedClassifier(ShardedLayer):
    """A linear layer and its cross-entropy loss, of which each rank holds a slice of the classes.

    Every rank must build it and call it, each with its own batch.

    Args:
        label_smoothing, ignore_index: As in `torch.nn.functional.cross_entropy`.
        cosface: A margin taken from the target's cosine. With either margin, even one of 0,
            features and class weights are normalised and logits are `scale` times their cosine.
        arcface: A margin in radians, added to the target's angle.
        sample_rate: In training mode, use the global batch's classes and this share of the rest.
        process_set: The ranks that share one copy of the layer: all of them, "host" for those of
            each host, or one's own set among equal sets that divide the job.
    """

    _dim = 0

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        cosface: float | None = None,
        arcface: float | None = None,
        scale: float = 64.0,
        sample_rate: float = 1.0,
        process_set: Spread = global_process_set,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.num_classes = num_classes
        self.label_smoothing, self.ignore_index = label_smoothing, operator.index(ignore_index)
        self.cosface, self.arcface, self.scale = cosface, arcface, scale
        self.sample_rate = sample_rate
        self._check_options(bias)
        super().__init__(in_features, num_classes, bias, process_set, device, dtype)

    def _check_options(self, bias: bool) -> None:
        for name, valid, wanted in [
            ("label_smoothing", 0 <= self.label_smoothing <= 1, "from 0 to 1"),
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
                "ShardedClassifier: cosface and arcface compare normalized, which leaves no place "
                "for a bias. Build the layer, or its nn.Linear, with bias=False."
            )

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
        layout, margin = self._layout, self._margin
        layout.require_current(self._label)
        self._check_options(self.bias is not None)  # A schedule may have changed them.
        rate = float(self.sample_rate if self.training else 1)
        own, header = _NO_LABELS, _Header(faulty=True)
        fault = self._shape_fault() or self._fault_in_features(features)
        if not (fault := fault or _fault_in_labels(labels, features)):
            features = features.reshape(labels.numel(), self.in_features)
            fetched = _fetch(labels)
            # The GPU computes these while the host checks the labels.
            normalized = self._normalized(features)
            norms = class_norms(self.weight) if margin and rate == 1 else None
            own = fetched()
            if not (kept := own != self.ignore_index).all():
                rows = torch.from_numpy(kept.nonzero()[0]).to(features.device)
                own, normalized = own[kept], self._normalized(features[rows])
            fault = self._fault_in_range(own)
            wanted = features.requires_grad and torch.is_grad_enabled()
            header = _Header(bool(fault), wanted, seeded.draw_seed() if rate < 1 else 0)
        options = f"smoothing {float(self.label_smoothing)}, {margin}, sample rate {rate}"
        headers, batches = self._gather_labels(
            "labels", global_process_set, header, own, fault, options
        )

        shard, weight, bias = self.shard, self.weight, self.bias
        local = np.concatenate([batches[rank] for rank in layout.shards.ranks or ()]) - shard.start
        local[(local < 0) | (local >= len(shard))] = -1
        targets = torch.from_numpy(local).to(weight.device, non_blocking=True)
        if rate < 1:
            chosen = self._sample(torch.from_numpy(np.concatenate(batches)), headers[0].seed, rate)
            targets = torch.searchsorted(chosen, targets).where(targets >= 0, -1)
            weight = weight.index_select(0, chosen)  # type: ignore[assignment]
            bias = None if bias is None else bias.index_select(0, chosen)  # type: ignore[assignment]
        count, wanted = sum(map(len, batches)), any(header.wants_features for header in headers)
        dtype, smoothing = self._operand_dtype(), self.label_smoothing
        inputs = LossInputs(
            self._label, layout, dtype, targets, count, wanted, smoothing, margin, norms
        )
        return CrossEntropy.apply(normalized, weight, bias, inputs)

    @eager
    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> torch.return_types.topk:
        """The `k` largest logits of each of this rank's rows, without margins, and their classes.

        All ranks that share the layer must call this. Only candidates travel, never all logits.
        """
        layout, margin, dtype = self._layout, self._margin, self._operand_dtype()
        layout.require_current(self._label)
        fault = self._shape_fault() or self._fault_in_features(features)
        if not 1 <= operator.index(k) <= self.num_classes:
            fault = f"k is {k}, and must be from 1 to {self.num_classes}."
        self._gather_labels(
            "topk", layout.shards, _Header(bool(fault)), _NO_LABELS, fault, f"k={k}"
        )

        shape, name = (*features.shape[:-1], k), f"{self._label} topk"
        features = self._normalized(features.reshape(-1, self.in_features)).to(dtype)
        features, rows = exchange.gather(features, layout.shards, f"{name} features")
        logits = Logits(features, self.weight, self.bias, margin.scale if margin else None)
        held = even_counts(self.num_classes, layout.size)
        width = min(k, max(held))
        merged = []
        for part in self._best(logits, width):
            padded = functional.pad(part, (0, width - part.shape[1]))
            candidates = exchange.return_rows(padded, rows, layout.shards, name)
            merged.append(torch.cat([x[:, :n] for x, n in zip(candidates, held, strict=True)], 1))
        values, classes = _largest(merged[0], merged[1], k)
        return torch.return_types.topk((values.view(shape), classes.view(shape)))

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

    def _gather_labels(
        self,
        what: str,
        process_set: ProcessSet,
        header: _Header,
        labels: Labels,
        fault: str | None,
        options: str,
    ) -> tuple[list[_Header], list[Labels]]:
        """Every rank's header and labels. One rank's `fault` is raised on all, so none waits."""
        message = torch.from_numpy(np.concatenate([np.array(header, np.int64), labels]))
        context: dict[str, int | str] = {"the layer": self._label, "the options": options}
        context["the operands' dtype"] = str(self._operand_dtype())
        joined, lengths = exchange.gather(
            message, process_set, f"ShardedClassifier {what}", context
        )
        messages = np.split(joined.numpy(), list(accumulate(lengths[:-1])))
        headers = [_Header(*message[: len(header)].tolist()) for message in messages]
        if any(header.faulty for header in headers):
            faults = gather_objects(fault, "ShardedClassifier faults", process_set)
            table = by_rank({rank: fault for rank, fault in faults.items() if fault})
            raise ValueError(f"{self._label} cannot take this batch.\n{table}")
        return headers, [message[len(header) :] for message in messages]

    def _fault_in_features(self, features: Tensor) -> str | None:
        if not isinstance(features, Tensor) or not features.is_floating_point():
            return f"features must be a floating-point tensor, not {_kind(features)}."
        if features.shape[-1:] != (self.in_features,):
            return (
                f"features have the shape {tuple(features.shape)}, not (..., {self.in_features})."
            )
        if features.device != self.weight.device:
            return f"features are on {features.device}, and the layer is on {self.weight.device}."
        return None

    def _fault_in_range(self, labels: Labels) -> str | None:
        if not len(wrong := labels[(labels < 0) | (labels >= self.num_classes)]):
            return None
        return (
            f"the label {int(wrong[0])} is out of range ({len(wrong)} in all). Labels go from 0 to "
            f"{self.num_classes - 1}, or are ignore_index ({self.ignore_index})."
        )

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


def _fetch(labels: Tensor) -> Callable[[], Labels]:
    """Start to copy them to the host. The result waits for that, and not for later work."""
    copy = labels.flatten().long().to("cpu", non_blocking=labels.is_cuda)
    copied = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def wait() -> Labels:
        if copied:
            copied.synchronize()
        return copy.numpy()

    return wait


def _largest(values: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, order = values.topk(k)
    return values, classes.gather(1, order)


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def _fault_in_labels(labels: Tensor, features: Tensor) -> str | None:
    if not isinstance(labels, Tensor) or (
        labels.numel() and (labels.is_floating_point() or labels.is_complex())
    ):
        return f"labels must be a tensor of integers, not {_kind(labels)}."
    if labels.shape != features.shape[:-1]:
        return (
            f"labels have the shape {tuple(labels.shape)}, and features of shape "
            f"{tuple(features.shape)} need {tuple(features.shape[:-1])}."
        )
    return None
