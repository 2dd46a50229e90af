"""Lists the public names, signatures and flags. `python -m tests.product.surface` pins them."""

import argparse
import enum
import importlib
import inspect
from pathlib import Path

from roundel._cli.main import build_parser

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ["roundel", "roundel.checkpoint", "roundel.elastic", "roundel.kvstore", "roundel.nn"]


def _signature(function):
    def plain(parameter):
        default = parameter.default
        if type(default).__name__ == "ProcessSet":
            default = "global_process_set"
        elif isinstance(default, enum.Enum):
            default = default.name
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(plain, inspect.signature(function).parameters.values()))))


def _describe(name, value):
    if inspect.isfunction(value):
        yield name + _signature(value)
    elif not inspect.isclass(value):
        yield name
    else:
        yield f"{name}: {', '.join(b.__name__ for b in value.__bases__ if b.__module__)}"
        ours = [base for base in value.__mro__[::-1] if base.__module__.startswith("roundel")]
        members = {key: None for base in ours for key in vars(base)}
        for key in sorted(key for key in members if key == "__init__" or key[0] != "_"):
            member = getattr(value, key)
            routine = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"{name}.{key}" + (_signature(member) if routine else "")


def names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def parsers(parser=None):
    yield (parser := parser or build_parser())
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from parsers(child)


def lines():
    for name, value in names():
        yield from _describe(name, value)
    for parser in parsers():
        for action in parser._actions:
            yield from (
                f"{parser.prog} {flag}"
                for flag in action.option_strings
                if flag not in ("-h", "--help")
            )


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
