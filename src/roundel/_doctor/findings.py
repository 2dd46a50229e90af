"""What a check has to say."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """A note is about something optional; a warning, a trap; an error, something broken."""

    status: Literal["ok", "note", "warning", "error"]
    text: str
    advice: str | None = None  # What to do. Everything but "ok" has some.
    facts: dict[str, Any] = field(default_factory=dict)  # The same as `text`, for programs.
