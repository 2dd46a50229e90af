"""Batch normalization with the statistics of the whole batch, wherever its parts are."""

import copy
import sys
from collections.abc import Sequence
from itertools import islice
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._job.lifecycle import is_initialized
from roundel.nn._batch_norm import kernels
from roundel.nn._batch_norm.function import Group, Part, Statistics, global_statistics, normalize
from roundel.nn._batch_norm.kernels import per_channel
from roundel.nn._data_parallel import threads


class SyncBatchNorm(_BatchNorm):
    """Batch normalization of `(N, C, ...)` inputs, over the ranks' batches taken together.

    In training, every rank of `process_set` must call the same layers in the same order, in
    forward and in backward; ranks in `join()` are left out. Batches may have any sizes, zero
    included. Inside `roundel.nn.DataParallel` the replicas' batches are combined too. Each pass
    makes one collective, and evaluation makes none. Before `init()`, there is only this process.

    Args:
        num_features: The number of channels. It and the other positional arguments are those of
            `torch.nn.BatchNorm2d`.
        process_set: The ranks whose batches are taken together.

    Raises:
        ValueError: On every rank, if the whole batch has just one value for each channel.
        DeadlockError: If only some ranks call the layer. It names the layer and the ranks.

    Example:
        ```python
        model = roundel.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        ```
    """

    _path: str | None = None  # Where it is in its model. Ranks pair up their calls by this.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        process_set: ProcessSet = global_process_set,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_set = _checked(process_set)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> nn.Module:
        """Replace every batch norm layer in `module`, and return it (or its replacement).

        The new layers keep the parameters, buffers, hooks and mode of the old ones, so an
        optimizer or a checkpoint that was made before still fits. Nothing is communicated.

        Raises:
            TypeError: For a layer whose class has a `forward` of its own, which would be lost,
                or a lazy layer that has not run yet. The module is then left as it was.
        """
        _checked(process_set)
        converted = {
            layer: cls._from(layer, path, process_set)
            for path, layer in module.named_modules()
            if isinstance(layer, _BatchNorm)
        }
        for parent in list(module.modules()):
            for name, child in parent._modules.items():
                if isinstance(child, _BatchNorm):
                    parent._modules[name] = converted[child]
        return converted[module] if isinstance(module, _BatchNorm) else module

    @classmethod
    def _from(cls, layer: _BatchNorm, path: str, process_set: ProcessSet) -> Self:
        what = f'convert_sync_batchnorm: "{path}" is a {type(layer).__name__}'
        if isinstance(layer, LazyModuleMixin):
            raise TypeError(f"{what}, which has no size yet. Run one batch through it first.")
        known = (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
        if type(layer).forward not in known:
            raise TypeError(
                f"{what}, whose own forward() would be lost. Split it into a plain batch norm and "
                "the rest, or derive its class from roundel.nn.SyncBatchNorm."
            )
        new = cls.__new__(cls)
        for name, value in vars(layer).items():
            if name not in ("process_group", "_compiled_call_impl"):
                vars(new)[name] = copy.copy(value) if isinstance(value, dict | set) else value
        new.process_set, new._path = process_set, path or None
        return new

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(input)
        compiling = torch.compiler.is_compiling()
        alone = "_original" not in vars(self) and self._ranks() is None
        # PyTorch's eager CPU kernel is not used even then: it is inexact for large means.
        if alone and (compiling or not input.is_cpu):
            return super().forward(input)
        if compiling:
            return torch.compiler.disable(self._synchronized_forward)(input)
        return self._synchronized_forward(input)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"{self._label()} takes inputs of shape (N, {self.num_features}, ...), "
                f"not {tuple(input.shape)}."
            )

    def _replicate_for_data_parallel(self) -> Self:
        replica: Self = super()._replicate_for_data_parallel()
        vars(replica)["_original"] = self  # Not by setattr, which would make it a submodule.
        return replica

    def _ranks(self) -> ProcessSet | None:
        """The ranks to combine statistics with, if there are any others."""
        if not self.training or (self.process_set is global_process_set and not is_initialized()):
            return None
        return self.process_set if self.process_set.size() > 1 else None

    def _label(self) -> str:
        """For messages. The search for a path that is not known yet is slow."""
        return _label(_paths_around(self)[self] if self._path is None else self._path)

    def _synchronized_forward(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        if not x.is_floating_point():
            raise TypeError(f"{self._label()} takes floating-point inputs, not {x.dtype}.")
        for held in (self.weight, self.running_mean):
            if held is not None and held.device != x.device:
                raise ValueError(
                    f"{self._label()} is on {held.device}, but its input is on {x.device}. "
                    "Move both to roundel.device()."
                )
        dtype = kernels.statistics_type(x)
        weight, bias = (
            x.new_full([self.num_features], default, dtype=dtype) if p is None else p.to(dtype)
            for p, default in ((self.weight, 1), (self.bias, 0))
        )
        return self._synchronize([Part(kernels.dense(x), weight, bias)], None)[0]

    def _synchronize(
        self, parts: list[Part], replicas: threads.ReplicaThreads | None
    ) -> list[Tensor]:
        original: SyncBatchNorm | None = vars(self).get("_original")
        if original is None:
            return self._normalize(parts, replicas)
        if not threads.in_replica():
            raise RuntimeError(
                f"A replica of {original._label()} was called where it cannot meet the others. "
                "Use roundel.nn.DataParallel instead of PyTorch's, and put activation "
                "checkpointing around DataParallel, not inside it."
            )
        with_gradients = torch.is_grad_enabled()

        def work(given: list[list[Part]], replicas: threads.ReplicaThreads) -> list[list[Tensor]]:
            with torch.set_grad_enabled(with_gradients):
                outputs = iter(original._synchronize([p for own in given for p in own], replicas))
            return [list(islice(outputs, len(own))) for own in given]

        outputs: list[Tensor] = threads.synchronize(original, original._label, work, parts)
        return outputs

    def _normalize(
        self, parts: Sequence[Part], replicas: threads.ReplicaThreads | None
    ) -> list[Tensor]:
        ranks = self._ranks()
        if ranks and self._path is None:  # Not earlier: only here do all ranks run the same code.
            for layer, path in _paths_around(self).items():
                layer._path = path if layer._path is None else layer._path
        group = Group(_label(self._path), ranks)
        statistics = global_statistics([part.x for part in parts], group)
        if self.training and self.track_running_stats:
            self._track(statistics)
        if statistics is None:
            return [(x * per_channel(w, x) + per_channel(b, x)).to(x.dtype) for x, w, b in parts]
        earlier = replicas.dependency if replicas else None
        outputs, dependency = normalize(parts, statistics, self.eps, group, earlier)
        if replicas and group.ranks and dependency.requires_grad:
            replicas.dependency = dependency
        return outputs

    @torch.no_grad()
    def _track(self, statistics: Statistics | None) -> None:
        rate: Any = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                rate = self.num_batches_tracked.double().reciprocal()
        if statistics and self.running_mean is not None and self.running_var is not None:
            count, mean, variance = statistics
            unbiased = variance * (count / (count - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                # Through .data, as PyTorch's kernel does: a graph may have saved the buffer.
                running.data.copy_(running.double().lerp(new, rate))


def _checked(process_set: Any) -> ProcessSet:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(
            f"SyncBatchNorm: process_set must be a ProcessSet, not {type(process_set).__name__}. "
            "Make one with roundel.add_process_set(ranks)."
        )
    return process_set


def _label(path: str | None) -> str:
    return f"SyncBatchNorm {path}" if path else "SyncBatchNorm"


def _paths_around(layer: SyncBatchNorm) -> dict[SyncBatchNorm, str]:
    """The paths of all SyncBatchNorm layers in the outermost running module that holds `layer`.

    A module does not know its parents, and a count of constructions would differ between ranks
    as soon as one of them built an extra model.
    """
    callers: dict[int, nn.Module] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module):
                callers[id(caller)] = caller
        frame = frame.f_back
    for model in reversed(callers.values()):
        paths = {m: path for path, m in model.named_modules() if isinstance(m, SyncBatchNorm)}
        if layer in paths:
            return paths
    return {layer: ""}
