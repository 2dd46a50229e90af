"""Reads the YAML file of `horovodrun --config-file`."""

import argparse
import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from roundel._adapter.launcher import SWITCH_WORDS, UsageError, read_text

MAX_CHARACTERS = 2**16


def read(
    path: str, keys: Mapping[str, tuple[str, Callable[[str], Any]]], warn: Callable[[str], None]
) -> dict[str, Any]:
    """The file's values by name. `keys` gives the name and the type for each dotted key."""
    text = read_text(path, "config file").rstrip("\x1a").replace("\xa0", " ")
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"The config file {path} is longer than {MAX_CHARACTERS} characters.")
    values, lines = {}, dict[str, int]()
    try:
        # Nodes, not values: they know their lines, and aliases in them are never expanded.
        for key, node in _entries(yaml.compose(text, yaml.SafeLoader), keys):
            line = node.start_mark.line + 1
            if key not in keys:
                near = difflib.get_close_matches(key[:80], keys, 1)
                hint = f" Did you mean {near[0]}?" if near else ""
                warn(f"{path}, line {line}: the unknown key {key[:80]!r} is ignored.{hint}")
            elif lines.setdefault(key, line) != line:
                raise _problem(node, f"{key} was given already, on line {lines[key]}")
            elif not _is_empty(node):
                name, kind = keys[key]
                values[name] = _convert(key, node, kind)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"In {path}{where}: {error.problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"In {path}: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise UsageError(f"In {path}: the values are nested too deeply.") from None
    return values


def _entries(root: yaml.Node | None, keys: Mapping[str, object]) -> Iterator[tuple[str, yaml.Node]]:
    sections, seen = {key.partition(".")[0] for key in keys if "." in key}, set()
    for name, node in _pairs(root, "the file"):
        if name not in sections:
            yield name, node
        elif name in seen:
            raise _problem(node, f"the section {name} was given already")
        else:
            seen.add(name)
            yield from ((f"{name}.{key}", value) for key, value in _pairs(node, name))


def _pairs(node: yaml.Node | None, what: str) -> Iterator[tuple[str, yaml.Node]]:
    if node is None or _is_empty(node):
        return
    if not isinstance(node, yaml.MappingNode):
        raise _problem(node, f"{what} must hold lines of the form `key: value`")
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be a plain name")
        yield key.value.strip().lower().replace("-", "_"), value


def _is_empty(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")


def _convert(key: str, node: yaml.Node, kind: Callable[[str], Any]) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise _problem(node, f"{key} must be a single value")
    text = node.value.strip()
    if kind is bool:
        if text.lower() not in SWITCH_WORDS:
            raise _problem(node, f"{key} must be true or false, not {text[:40]!r}")
        return SWITCH_WORDS[text.lower()]
    try:
        return kind(text)
    except argparse.ArgumentTypeError as error:
        raise _problem(node, f"{key} {error}") from None


def _problem(node: yaml.Node, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)
