"""The `roundel` logger. It prints to stderr unless the program has set up logging itself."""

import contextlib
import logging
import sys

from roundel._settings import LOG_LEVELS, Settings

log = logging.getLogger("roundel")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and log.handlers == [self]:
            with contextlib.suppress(OSError):  # A full disk must not fail the job.
                print(self.format(record), file=sys.stderr, flush=True)


_fallback = _Fallback()
log.addHandler(_fallback)


def configure(settings: Settings) -> None:
    if settings.log_level != Settings.log_level or log.level == logging.NOTSET:
        log.setLevel(LOG_LEVELS[settings.log_level])
    stamp = "" if settings.log_hide_time else "%(asctime)s "
    _fallback.setFormatter(logging.Formatter(stamp + "roundel %(levelname)s: %(message)s"))
