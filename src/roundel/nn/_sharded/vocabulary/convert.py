"""Puts sharded layers in the place of a model's embedding and head, and takes them out again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from roundel._collectives.process_set import global_process_set
from roundel._errors import RoundelError
from roundel._training.locality import clear_locality
from roundel.nn._sharded.layer import ShardedLayer, resize_
from roundel.nn._sharded.layout import Spread
from roundel.nn._sharded.vocabulary import layers, trial

Model = TypeVar("Model", bound=nn.Module)


class _Conversion(NamedTuple):
    """What `unshard_vocabulary` needs. A converted model has it as `_roundel_vocabulary`."""

    embedding: layers.VocabularyEmbedding
    head: layers.VocabularyHead
    dense_head: nn.Linear  # It has no parameters meanwhile.
    loss_function: Callable[..., Tensor]
    overridden: list[tuple[nn.Module, str, Any]]  # With the instance's own attribute, or None.


@torch.inference_mode(False)
def shard_vocabulary(
    model: Model,
    *,
    process_set: Spread = global_process_set,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    recompute: bool | None = None,
) -> Model:
    """Divide the embedding and the head of a Hugging Face causal language model among the ranks.

    Every rank must call this, before the optimizer is wrapped. The model is changed in place, and
    its vocabulary gets the weights of rank 0. A tied embedding and head stay tied.

    From then on every rank must take part in each call of the model, with a batch of its own.
    With `labels`, the output's `loss` is the mean over the tokens of all ranks, and its `logits`
    are None. Without, the output has this rank's logits. `generate` works when every rank calls it.

    Args:
        model: The model, or a wrapper that passes its attributes on, as those of PEFT and
            `torch.compile` do.
        process_set: As for `ShardedClassifier`, and so are `label_smoothing`, `z_loss` and
            `recompute`.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is not a Hugging Face model with a language-model head.
        ValueError: If the sharded layers would not compute exactly what the model does, or if it
            is sharded already. The model is then unchanged.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> roundel.nn.shard_vocabulary(model)
        >>> ids = torch.randint(50_257, (2, 16))
        >>> model(input_ids=ids, labels=ids).loss.backward()
    """
    inner = _language_model(model, "shard_vocabulary")
    if hasattr(inner, "_roundel_vocabulary"):
        raise ValueError(f"shard_vocabulary: this {type(inner).__name__} is sharded already.")
    dense_embedding, dense_head = inner.get_input_embeddings(), inner.get_output_embeddings()
    try:
        transform = trial.examine(inner, dense_embedding, dense_head)
    except trial.Refusal as refusal:
        raise ValueError(
            f"shard_vocabulary cannot convert this {type(inner).__name__} exactly: {refusal}. The "
            "model is unchanged, and can be trained without a sharded vocabulary."
        ) from refusal.__cause__
    common: dict[str, Any] = {"process_set": process_set, "device": "meta"}
    words, width = dense_embedding.weight.shape
    embedding = layers.VocabularyEmbedding(words, width, dense_embedding.padding_idx, **common)
    head = layers.VocabularyHead(
        dense_head.weight.shape[1],
        dense_head.weight.shape[0],
        dense_head.bias is not None,
        softcap=transform.softcap,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        recompute=recompute,
        **common,
    )
    head.logit_factor = transform.factor
    pairs = {embedding: dense_embedding, head: dense_head}
    for parameter, shard in _shards_from_rank_0(pairs).items():
        resize_(parameter, shard)
    for layer, dense in pairs.items():
        _hand_over(inner, dense, layer)
    embedding.original, dense_embedding.padding_idx = dense_embedding, None

    overrides = _overrides(inner, embedding, head)
    overridden = [(module, name, vars(module).get(name)) for module, name, _ in overrides]
    inner._roundel_vocabulary = _Conversion(
        embedding, head, dense_head, inner.loss_function, overridden
    )
    inner.loss_function = functools.partial(layers.loss_function, head, inner.loss_function)
    for module, name, method in overrides:
        setattr(module, name, method)
    return model


@torch.inference_mode(False)
def unshard_vocabulary(model: Model) -> Model:
    """Undo `shard_vocabulary`, tie included, so that `save_pretrained` writes an ordinary model.

    Every rank must call this, and each gets the whole vocabulary. The parameters stay the same
    objects, so after another `shard_vocabulary` the same optimizer can go on training them.

    Args:
        model: A model that `shard_vocabulary` has converted.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is not a Hugging Face model with a language-model head.
        ValueError: If its vocabulary is not sharded.

    Example:
        >>> roundel.nn.unshard_vocabulary(model)
        >>> if roundel.rank() == 0:
        ...     model.save_pretrained("tuned")
    """
    inner = _language_model(model, "unshard_vocabulary")
    if not hasattr(inner, "_roundel_vocabulary"):
        raise ValueError(f"unshard_vocabulary: this {type(inner).__name__} is not sharded.")
    embedding, head, dense_head, loss_function, overridden = inner._roundel_vocabulary
    wholes = {p: layer._whole(name) for p, (layer, name) in _parameters(embedding, head).items()}
    for parameter, whole in wholes.items():
        resize_(parameter, whole)
        clear_locality(parameter)
    embedding.original.padding_idx = embedding.padding_idx
    _hand_over(inner, embedding, embedding.original)
    _hand_over(inner, head, dense_head)

    inner.loss_function = loss_function
    del inner._roundel_vocabulary
    for module, name, previous in overridden:
        delattr(module, name) if previous is None else setattr(module, name, previous)
    return model


def _language_model(model: Any, what: str) -> Any:
    """`model`, or the Hugging Face model that it wraps."""
    if isinstance(model, nn.Module) and hasattr(model, "get_output_embeddings"):
        inner: Any = next((x for x in model.modules() if hasattr(type(x), "loss_function")), None)
        if inner is not None and inner.get_output_embeddings() is not None:
            return inner
    raise TypeError(
        f"{what} takes a Hugging Face causal language model, as AutoModelForCausalLM gives it, not "
        f"{type(model).__name__}. In other models, use ShardedEmbedding and ShardedClassifier."
    )


def _parameters(*modules: Any) -> dict[Tensor, tuple[Any, str]]:
    """The module and name of each of their parameters. A tied one is listed once."""
    return {p: (x, name) for x in modules for name, p in x.named_parameters(recurse=False)}


def _shards_from_rank_0(pairs: dict[ShardedLayer, nn.Module]) -> dict[Tensor, Tensor]:
    """This rank's part of each parameter of the dense layers."""
    sharded, shards = {dense: layer for layer, dense in pairs.items()}, {}
    for parameter, (dense, name) in _parameters(*sharded).items():
        layer, whole = sharded[dense], parameter.detach()
        shards[parameter] = whole.new_empty(getattr(layer, name).shape)
        layer._copy_from_rank_0(name, whole, shards[parameter])
    return shards


def _hand_over(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Give `new` the parameters of `old`, and its places in `model`."""
    for name, parameter in list(old.named_parameters(recurse=False)):
        setattr(new, name, parameter)
        old._parameters[name] = None
    new.train(old.training)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(name, new)


def _overrides(
    model: Any, embedding: layers.VocabularyEmbedding, head: layers.VocabularyHead
) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
    """The methods to replace. They are partials, which follow a model into a copy or a pickle."""

    def around(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        original = getattr(model, name)
        method = functools.partial(function, *arguments, original)
        # generate() and trainers read the signature to learn which inputs a model takes.
        return model, name, functools.update_wrapper(method, original, ["__doc__"], [])

    names = list(inspect.signature(model.forward).parameters)
    overrides = [around("forward", layers.forward, head, names)]
    if hasattr(model, "generate"):
        overrides.append(around("generate", layers.generate, (embedding, head)))
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and embedding in module.modules():
            overrides.append((module, "save_pretrained", _refuse_to_save))
    return overrides


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise RoundelError(
        "save_pretrained would write only this rank's part of the vocabulary. Call "
        "roundel.nn.unshard_vocabulary(model) on every rank first, or save a checkpoint with "
        "roundel.checkpoint.save()."
    )
