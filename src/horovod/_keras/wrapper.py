"""Makes the object that stands for a Keras optimizer: an instance of a subclass, with its state."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from horovod._keras.gradients import Reducer
from horovod._keras.versions.base import Version


class Distributed:
    """A mixin that precedes the optimizer's own class. Its fields are set on a class made for each
    wrapper, because the wrapper shares its instance dictionary with the wrapped optimizer.
    """

    _plain: Callable[[], Any]  # Not the optimizer itself, which Keras would find and save.
    _keras: Version
    _reducer: Reducer

    def __getattr__(self, name: str) -> Any:
        if name != "_optimizer":  # Outside code reads it. Keras would save a property's value.
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._plain()

    def register_local_var(self, var: Any) -> None:
        """Leave `var` to each rank: its gradient is not reduced, and it is not broadcast."""
        self._reducer.keep_local(var)

    def _when_due(
        self, due: Any, variables: list[Any], update: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        if due is not True:
            self._keras.build(self._plain(), variables)  # A branch of a graph cannot make slots.
        return self._keras.bridge.cond(due, update, skip)


def wrap(version: Version, optimizer: Any, reducer: Reducer) -> Any:
    """An optimizer that shares its state with `optimizer`, and gives its gradients to `reducer`."""
    for cls in version.loss_scale_types:
        _reduce_before_loss_scaling(cls)
    plain = unwrapped(optimizer)
    return _sharing_state(plain, _class_for(version, plain, reducer))


def unwrapped(optimizer: Any) -> Any:
    return optimizer._plain() if isinstance(optimizer, Distributed) else optimizer


def local_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._reducer.local.values()) if isinstance(optimizer, Distributed) else []


def _class_for(version: Version, plain: Any, reducer: Reducer) -> type:
    base = type(plain)
    fields = {"_keras": version, "_reducer": reducer, "_plain": lambda self: plain}
    for name, method in vars(version.mixin).items():
        if inspect.isfunction(method):
            fields[name] = version.bridge.unconverted(method)
    # Keras saves a class by its names. With the plain one's, a checkpoint opens without Horovod.
    cls = type(base.__name__, (version.mixin, base), fields | version.public_names(base))
    saving = version.keras.saving
    package, _, name = saving.get_registered_name(base).partition(">")
    if name:
        for each in (cls, base):  # A name loads as the class that was registered last.
            saving.register_keras_serializable(package, name)(each)
    return cls


def _sharing_state(optimizer: Any, cls: type) -> Any:
    shared: Any = object.__new__(cls)
    object.__setattr__(shared, "__dict__", vars(optimizer))
    return shared


@functools.cache
def _reduce_before_loss_scaling(loss_scale_class: Any) -> None:
    """Turn every `LossScaleOptimizer(distributed)` into `distributed(LossScaleOptimizer(plain))`.

    Under mixed_float16, `compile` wraps the optimizer in one, and offers no hook. Left that way,
    a rank whose own gradients overflow would skip the step and its reduction. Reduced first, an
    overflow reaches every rank, and all skip the step and keep the same scale.
    """
    original = loss_scale_class.__init__

    @functools.wraps(original)
    def init(self: Any, inner_optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(self, unwrapped(inner_optimizer), *args, **kwargs)
        if isinstance(inner := inner_optimizer, Distributed):
            cls = _class_for(inner._keras, _sharing_state(self, type(self)), inner._reducer)
            object.__setattr__(self, "__class__", cls)

    loss_scale_class.__init__ = init
