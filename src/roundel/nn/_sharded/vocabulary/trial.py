"""Finds what a model does around its embedding and head, and refuses what cannot be reproduced.

Architectures are too many to list, and their options have too many names. So the model runs once
on a few tokens, its head's output is replaced by known logits, and what comes out is examined.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from roundel._kernels.softmax.objective import capped
from roundel.nn._sharded.embedding import unsupported_option
from roundel.nn._sharded.layer import is_plain
from roundel.nn._sharded.vocabulary.layers import PLACEHOLDER, look_up

# The first logit is too small for a cap to change, and the second so large that it shows the cap.
_TINY, _HUGE = 2.0**-20, 2.0**40
_TOLERANCE = 1e-5
_TOKENS = 6


class Refusal(Exception):
    """Its message says what about a model is in the way, as in "its head is ..."."""


class Transform(NamedTuple):
    """What a model does to its head's output: it multiplies it by `factor`, and then caps it."""

    factor: float
    softcap: float | None


def examine(model: Any, embedding: nn.Embedding, head: nn.Linear) -> Transform:
    """The model is left as it was, whether this returns or raises `Refusal`."""
    _check_layers(model, embedding, head)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            _check_look_up(embedding)
            return _run(model, embedding, head)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"a trial run with input_ids and labels failed ({error!r:.200})") from error
    finally:
        for module, training in modes.items():
            module.training = training


def _check_layers(model: nn.Module, embedding: nn.Embedding, head: nn.Linear) -> None:
    if not is_plain(head, nn.Linear) or list(head.state_dict()) not in (
        ["weight"],
        ["weight", "bias"],
    ):
        raise Refusal(f"its head is not a plain nn.Linear, but {type(head).__name__}")
    if head._forward_hooks or head._forward_pre_hooks:
        raise Refusal("its head has hooks, which need whole logits")
    if not isinstance(embedding, nn.Embedding) or list(embedding.state_dict()) != ["weight"]:
        raise Refusal(f"its embedding is not a plain nn.Embedding, but {type(embedding).__name__}")
    if option := unsupported_option(embedding):
        raise Refusal(f"its embedding uses {option}")
    own = [embedding.weight, *head.parameters()]
    if any(type(x) is not nn.Parameter or x.is_meta or not x.is_floating_point() for x in own):
        raise Refusal("its vocabulary is quantized, distributed already, or on the meta device")
    addresses = {parameter.data_ptr() for parameter in own}
    for name, module in model.named_modules():
        shares = any(x.data_ptr() in addresses for x in module.parameters(recurse=False))
        if shares and module not in (embedding, head):
            raise Refusal(f'"{name}" shares a parameter with its embedding or head')
    if len(addresses) < len(set(own)):
        raise Refusal("its embedding and head share memory, but are two parameters")


def _check_look_up(embedding: nn.Embedding) -> None:
    """An embedding with a `forward` of its own must depend on a row's values, not on its id."""
    if is_plain(embedding, nn.Embedding):
        return
    weight, padding = embedding.weight, embedding.padding_idx
    for ids in torch.arange(len(weight), device=weight.device).split(4096):
        expected = embedding(ids[None])
        embedding.padding_idx = None
        try:
            found = look_up(embedding, (ids[-1] - ids)[None], weight[ids.flip(0)])
        finally:
            embedding.padding_idx = padding
        if not torch.equal(found, expected):
            raise Refusal(f"{type(embedding).__name__} does more than look up and scale rows")


class _Uses(TorchFunctionMode):
    """Counts the operations that compute a tensor from any of `parameters`."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.ids, self.count = set(map(id, parameters)), 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(x) in self.ids for x in tree_leaves((args, kwargs))):
            self.count += any(isinstance(x, Tensor) for x in tree_leaves(result))
        return result


@contextlib.contextmanager
def _noting_losses(model: Any) -> Iterator[list[Tensor]]:
    """Collect what the model's loss function returns, and give the model the placeholder."""
    original, losses = model.loss_function, []

    def note(*args: Any, **kwargs: Any) -> Tensor:
        losses.append(original(*args, **kwargs))
        return torch.tensor(PLACEHOLDER, device="cpu")

    model.loss_function = note
    try:
        yield losses
    finally:
        model.loss_function = original


def _run(model: Any, embedding: nn.Embedding, head: nn.Linear) -> Transform:
    generator = torch.Generator().manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "device": "cpu"}
    ids = torch.randint(min(len(embedding.weight), len(head.weight)), (1, _TOKENS), **options)
    labels = ids.index_fill(1, ids.new_tensor(2), -100)
    known = 10 * torch.randn(1, _TOKENS, len(head.weight), dtype=torch.float64, **options)
    known[0, -1, 0], known[0, -1, -1] = _TINY, _HUGE  # The last position has no label.
    calls: list[nn.Module] = []

    def replace(module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        calls.append(module)
        if module is head and output.shape != known.shape:
            raise Refusal("its head does not get one row of features for each token")
        return known.to(output.device, copy=True) if module is head else None

    device = embedding.weight.device
    with (
        embedding.register_forward_hook(replace),
        head.register_forward_hook(replace),
        _noting_losses(model) as losses,
        _Uses([embedding.weight, *head.parameters()]) as uses,
    ):
        output = model(
            input_ids=ids.to(device), labels=labels.to(device), use_cache=False, return_dict=True
        )
    if calls.count(head) != 1 or uses.count != len(calls):
        raise Refusal("it uses its vocabulary in other ways than to embed tokens and call its head")
    transform = _transform(known, output.logits.double().cpu())
    if transform.factor != 1 and head.bias is not None:
        raise Refusal("it scales logits that have a bias")
    if len(losses) != 1:
        raise Refusal("it does not compute its loss with its loss_function")
    if output.loss.item() != PLACEHOLDER:
        raise Refusal("it adds a term of its own to the loss, such as a router's or a z-loss")
    logits = capped(known * transform.factor, transform.softcap)
    expected = functional.cross_entropy(logits[0, :-1], labels[0, 1:])
    if not math.isclose(losses[0].item(), expected.item(), rel_tol=_TOLERANCE):
        raise Refusal("its loss is not the mean cross-entropy of each next token")
    return transform


def _transform(known: Tensor, logits: Tensor) -> Transform:
    if logits.shape == known.shape:
        factor, top = logits[0, -1, 0].item() / _TINY, logits[0, -1, -1].item()
        factor = 1.0 if math.isclose(factor, 1) else factor
        softcap = None if math.isclose(top, factor * _HUGE, rel_tol=_TOLERANCE) else top
        if torch.allclose(logits, capped(known * factor, softcap), _TOLERANCE, _TOLERANCE):
            return Transform(factor, softcap)
    raise Refusal("it changes its logits by more than a factor and a soft cap")
