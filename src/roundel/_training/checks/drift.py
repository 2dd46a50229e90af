"""Notices when the replicas that an optimizer trains drift apart, with no collective of its own.

A fingerprint of the replica travels in each reduction's summary when a check is due. If the ranks'
fingerprints differ, the replicas are only suspect: a script may nudge its weights for a backward
pass and put them back, as sharpness-aware training does. So they are compared again in `step()`.
"""

import weakref
import zlib
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._log import log
from roundel._training import buffers
from roundel._training.checks import replicas
from roundel._training.options import Options
from roundel._training.parameters import Named, Parameters
from roundel._transport.tensor_list import as_bytes

_VERSION = attrgetter("_version")
_PROBED = 12  # The most weights that are sampled after every update, for the last check.
_OTHER_CAUSES = (
    "If ranks change their gradients differently after backward(), call optimizer.synchronize() "
    "afterwards. If the forward pass changes the weights, make that change on all ranks after "
    "step() instead; only the max_norm of embeddings in a model given to "
    "roundel.DistributedOptimizer is taken care of."
)
_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Of buffers that differ.


class _Sampler:
    """Copies a few elements of each of some weights of one dtype and device, in one kernel.

    It keeps no views, which would hold on to the memory of a model that has moved.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        strides = [replicas.sample_stride(weight.numel()) for weight in weights]
        self.weights = weights
        self.lengths = [-(-w.numel() // s) for w, s in zip(weights, strides, strict=True)]
        self._arguments = weights, [(n,) for n in self.lengths], [(s,) for s in strides]

    @torch.no_grad()
    def __call__(self) -> Tensor:
        return torch.cat(list(map(Tensor.as_strided, *self._arguments)))


def _is_dense(weight: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    if type(data := weight.data) is not Tensor or data.layout != torch.strided:
        return False
    axes = sorted(range(data.dim()), key=data.stride().__getitem__, reverse=True)
    return data.permute(axes).is_contiguous()


def rounding_error(weight: Tensor) -> float:
    """How far an element may be off after being nudged and put back a few times."""
    if not weight.is_floating_point() or not weight.numel():
        return 0.0
    peak = weight.detach().abs().max().item()
    scale = 4 * peak if weight.element_size() <= 2 else 16 * max(peak, 1.0)
    return torch.finfo(weight.dtype).eps * scale


def is_rounding(gaps: Tensor, limit: float, half: bool, nudged: bool, weights: int) -> bool:
    """Whether a weight's differences between ranks are only what nudges have left behind.

    Unless a nudge was seen, one element alone in all the `weights` that differ is more likely a
    fault, and so is a difference in half precision, where rounding errors are as large as updates.
    """
    likely = nudged or (not half and (weights > 1 or int(gaps.count_nonzero()) > 1))
    return likely and bool(gaps.max() <= limit)


class DriftCheck(replicas.ReplicaCheck):
    """For the parameters of which the ranks of one process set hold replicas."""

    def __init__(self, process_set: ProcessSet, parameters: Parameters, options: Options) -> None:
        super().__init__(options.check_every, options.strict)
        self.process_set = process_set
        self.weights: Named = []
        self.nudged = False  # Whether the script has changed weights and put them back.
        self.name = ""
        self._parameters = parameters
        self._options = options
        self._tensors: list[Tensor] = []
        self._tables: list[Tensor] = []  # These are merged, and so need no check.
        self._structure: object = None
        self._addresses: list[int] = []
        self._samplers: list[_Sampler] = []
        self._probe: _Sampler | None = None  # For a few of the weights that train.
        self._versions: list[int] | None = None  # After the last update, ...
        self._last_sample: Tensor | None = None  # ... with what the probe found then.
        self.restart(0)

    def restart(self, step: int) -> None:
        """Check fully in this step, and in the next, which is the first to show unequal state."""
        self.suspect = self.unverified = False
        self._full_until = step + 1
        self._checked: int | None = None
        self._samples: list[tuple[Tensor, torch.Event | None]] = []
        self._seen: set[int] = set()  # Fingerprints of the weights in suspect backward passes.

    def watch(self, name: str, weights: Named, digest: int, step: int) -> None:
        """These are the weights from now on. `digest` stands for their buckets."""
        if (structure := (digest, [id(weight) for _, weight in weights])) != self._structure:
            self._structure, self._addresses = structure, []
            self._full_until, self._checked = step + 1, None
        renormed = buffers.renormed_tables(self._parameters.model)
        by_name = [weight for _, weight in sorted(weights, key=lambda pair: pair[0])]
        self._tables = [weight for weight in by_name if id(weight) in renormed]
        self.name, self.weights = name, [pair for pair in weights if id(pair[1]) not in renormed]
        self._tensors = [weight for _, weight in self.weights if not weight.is_inference()]
        if (addresses := _addresses(self._tensors)) != self._addresses:
            self._addresses, self._versions = addresses, None
            kinds: dict[object, list[Tensor]] = {}
            dense = [w for w in by_name if id(w) not in renormed and _is_dense(w)]
            for weight in dense:
                kinds.setdefault((weight.dtype, weight.device), []).append(weight)
            self._samplers = list(map(_Sampler, kinds.values()))
            trained = [w for w in max(kinds.values(), key=len, default=[]) if w.requires_grad]
            self._probe = _Sampler(trained[:: -(-len(trained) // _PROBED)]) if trained else None

    def is_full(self, step: int) -> bool:
        return self.every > 0 and (step <= self._full_until or step % self.every == 0)

    def fingerprint(self, step: int) -> int:
        """What this rank puts in the summary: zero, unless a check is due."""
        if self._checked != step and self.is_full(step):
            self._checked, self._samples = step, []
            return self._full_fingerprint()
        fingerprint = 0
        while self._samples:
            sample, copied = self._samples.pop()
            if copied:  # That was a step ago, so the GPU does not run dry meanwhile.
                copied.synchronize()
            fingerprint = zlib.crc32(as_bytes(sample).numpy().data, fingerprint)
        return fingerprint

    def _full_fingerprint(self) -> int:
        options = self._parameters.options(self._options.local_options)
        return replicas.fingerprint([*self.weights, *self._buffers()], options)

    def compare(self, fingerprint: int) -> None:
        """Where there is no summary: compare a fingerprint, if there is one, in a collective."""
        if fingerprint and len(set(self._gather(fingerprint))) > 1:
            self.doubt()

    def _gather(self, value: object) -> list[Any]:
        name = f"{self.name}, replica check"
        return list(gather_objects(value, name, self.process_set, skip_joined=True).values())

    def doubt(self) -> None:
        """The fingerprints have differed, in this backward pass or an earlier one of the step."""
        self.suspect = self.every > 0
        if self.suspect and len(self._seen) < 2:
            self._seen.add(replicas.fingerprint(self.weights, {}))

    def before_update(self, step: int) -> None:
        """Every active rank calls this in each step."""
        self.merge_tables()
        if not self.every:
            return
        if self.suspect:
            self._verify(f"step {step}")
        elif step % replicas.SAMPLE_EVERY == 0 and not self.is_full(step + 1):
            self._samples = [_to_host(sampler()) for sampler in self._samplers]

    def after_update(self) -> None:
        if self.every:
            self.unverified, self._versions = True, list(map(_VERSION, self._tensors))
            self._last_sample = self._probe() if self._probe else None

    def untouched(self) -> list[tuple[str, Tensor, bool]]:
        """The weights that seem to be as the last update left them, and whether that is sure.

        A write through `.data` leaves no trace but in the values, and only some were sampled.
        """
        now = zip(_addresses(self._tensors), map(_VERSION, self._tensors), strict=True)
        then = zip(self._addresses, self._versions or (), strict=False)
        same = {id(w) for w, a, b in zip(self._tensors, now, then, strict=False) if a == b}
        probe, sample, sure = self._probe, self._last_sample, set()
        if probe and sample is not None and same.issuperset(map(id, probe.weights)):
            pairs = zip(probe().split(probe.lengths), sample.split(probe.lengths), strict=True)
            sure = {id(w) for w, p in zip(probe.weights, pairs, strict=True) if torch.equal(*p)}
        return [(name, w, id(w) in sure) for name, w in self.weights if id(w) in same]

    def merge_tables(self) -> None:
        if self._tables:
            buffers.merge_renormed_rows(self._tables, f"{self.name}, max_norm", self.process_set)

    def check_now(self, when: str, with_options: bool) -> None:
        """A full check outside the steps. Every rank must call this."""
        self.merge_tables()
        if self.every:
            self.compare(self._full_fingerprint())
            self.unverified = False
            if self.suspect:
                self._verify(when, with_options)

    def _buffers(self) -> Named:
        model, own = self._parameters.model, self.process_set is self._options.process_set
        if model is None or not own or self._options.buffers or model in _warned:
            return []
        return buffers.shared_buffers(model, statistics=False)

    def _verify(self, when: str, with_options: bool = True) -> None:
        """Name what made the fingerprints differ, if it still does."""
        seen, self._seen, self.suspect, self.unverified = self._seen, set(), False, False
        sums, named = replicas.checksums_by_name(self.weights), self._buffers()
        nudged = self.nudged or bool(seen - {replicas.fingerprint(self.weights, {})})
        shapes = {name: buffer.shape for name, buffer in named}
        own = nudged, sums, replicas.checksums_by_name(named), shapes
        nudges, weights, contents, sizes = zip(*self._gather(own), strict=True)
        caches = replicas.differing(sizes)  # What has another shape on each rank is no replica.
        if drifting := [name for name in replicas.differing(contents) if name not in caches]:
            self._warn_of_buffers(drifting)
        self.nudged = any(nudges)
        if len({frozenset(table) for table in weights}) == 1:
            self._round_alike(replicas.differing(weights))
        difference = replicas.find_difference(
            self.weights,
            self._parameters.options(self._options.local_options) if with_options else {},
            name=f"{self.name}, replica check",
            process_set=self.process_set,
        )
        if difference:
            causes = f"\n{_OTHER_CAUSES}" if "differ in the parameter" in difference else ""
            self.report(f"{self.name}, {when}: {difference}{causes}")

    def _round_alike(self, names: list[str]) -> None:
        """Give the ranks the same bits again, where nudges have left only rounding errors."""
        weights = dict(self.weights)
        for name in names:
            if (weight := weights[name].data).is_sparse or not weight.is_floating_point():
                return
            most, least = start.allreduce(
                [weight, -weight],
                op="max",
                name=f"{self.name}, replica check",
                process_set=self.process_set,
                blocking=True,
            ).wait()
            half = weight.element_size() <= 2
            if not is_rounding(most + least, rounding_error(most), half, self.nudged, len(names)):
                return
            weight.copy_(most)

    def _warn_of_buffers(self, names: list[str]) -> None:
        assert self._parameters.model is not None
        _warned.add(self._parameters.model)
        if self.process_set.rank() == min(self._gather(self.process_set.rank())):
            log.warning(
                "The buffer %s differs across ranks, and a checkpoint keeps only one rank's. Pass "
                'buffers="broadcast" or "average" to DistributedOptimizer to keep buffers equal, '
                "or declare this one with roundel.keep_local(). This is logged only once.",
                replicas.and_more(names),
            )


def _addresses(weights: list[Tensor]) -> list[int]:
    return [weight.data_ptr() if weight.layout == torch.strided else 0 for weight in weights]


def _to_host(sample: Tensor) -> tuple[Tensor, torch.Event | None]:
    if not sample.is_cuda:
        return sample, None
    copy = sample.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(sample.device).record_event()
