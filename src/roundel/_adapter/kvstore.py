"""For running another framework's optimizers inside a `KVStore`.

A `Rule` makes each summed push, an `Update`, part of the stored value, an `Entry`. An adapter
derives one from `Rule` or `Updater`, and gives it to `set_rule`.
"""

from roundel.kvstore import KVStore
from roundel.kvstore._entry import Entry, Key, Options, Update, rows_of
from roundel.kvstore._peers import serial_number
from roundel.kvstore._rules import Rule, Updater, check_optimizer

__all__ = [
    "Entry",
    "Key",
    "Options",
    "Rule",
    "Update",
    "Updater",
    "check_optimizer",
    "rows_of",
    "serial_number",
    "set_rule",
]


def set_rule(store: KVStore, rule: Rule) -> None:
    """Finish the pushes that have started, and apply `rule` to later ones."""
    store._set_rule(rule)
