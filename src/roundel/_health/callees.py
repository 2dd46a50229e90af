"""Guesses from a thread's stack whether it will call a collective, and runs none of its code.

It reads the names that the functions on the stack use, looks them up in their variables and in
those variables' attributes, and goes on to the functions that it finds.
"""

import contextlib
import functools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

_COLLECTIVE = re.compile(
    r"(grouped_|sparse_)?(all_?(reduce|gather|to_?all)|reduce_?scatter)\w*"
    r"|broadcast(?!_(to|tensors|shapes|arrays))\w*|(monitored_)?barrier|backward|gather_objects?"
    r"|i(send|recv)|add_process_set|new_group"
)
_MOST_OBJECTS = 2000
_MOST_ITEMS = 16  # Of a tuple, list or dict, which may hold a thread's arguments or its callbacks.

_Found = tuple[Any, frozenset[str]]  # An object, and the names used by the code that can see it.


def may_call_a_collective(stack: Iterable[FrameType], follow: Callable[[str], bool]) -> bool:
    """Called functions are read if they are in a file of the stack, or in one to `follow`."""
    queue: deque[_Found] = deque()
    files = set()
    for frame in stack:
        if frame.f_code.co_filename != threading.__file__:
            files.add(frame.f_code.co_filename)
        elif frame.f_code.co_name != "run":  # The rest of that module leads to all other threads.
            continue
        names = _names(frame.f_code)
        if any(map(_COLLECTIVE.fullmatch, names)):
            return True
        queue += _variables(frame.f_locals.values(), frame.f_globals, names)
    seen: dict[tuple[int, frozenset[str]], Any] = {}  # It keeps the objects, and so their ids.
    while queue and len(seen) < _MOST_OBJECTS:
        value, names = queue.popleft()
        if type(value) is FunctionType:
            names = _names(value.__code__)
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if type(value) is not FunctionType:
            for part in _parts(value, names):
                queue.append((part, names))
                if type(part) is FunctionType:  # As a method, it has names of its own for `self`.
                    owner = value.__self__ if type(value) is MethodType else value
                    queue.append((owner, _names(part.__code__)))
        elif _COLLECTIVE.fullmatch(value.__name__):
            return True
        elif (file := value.__code__.co_filename) in files or follow(file):
            if any(map(_COLLECTIVE.fullmatch, names)):
                return True
            queue += _variables(_closure(value), value.__globals__, names)
    return False


def _names(code: CodeType) -> frozenset[str]:
    nested = (_names(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(code.co_names).union(*nested)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _variables(own: Iterable[Any], module: dict[str, Any], names: frozenset[str]) -> list[_Found]:
    return [(value, names) for value in (*own, *map(module.get, names))]


def _parts(value: Any, names: frozenset[str]) -> list[Any]:
    """What code that uses `names` can reach through `value`."""
    kind = type(value)
    if kind in (tuple, list, dict):
        return [*(value.values() if kind is dict else value)] if len(value) <= _MOST_ITEMS else []
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    tables: list[Any] = [vars(base) for base in kind.__mro__]
    with contextlib.suppress(AttributeError, TypeError):
        tables.append(object.__getattribute__(value, "__dict__"))
    parts = [table.get(name) for table in tables for name in (*names, "__call__")]
    return [part for part in parts if part is not None]
