"""Collects what Roundel logs."""

import contextlib
import logging


@contextlib.contextmanager
def logged():
    """The warnings and errors that Roundel logs in the block."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("roundel").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("roundel").removeHandler(handler)


def warnings_of(function):
    with logged() as messages:
        function()
    return messages
