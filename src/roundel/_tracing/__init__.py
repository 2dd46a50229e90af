"""Starting and stopping the timeline, and reading one."""

from roundel._tracing.control import start_timeline, stop_timeline

__all__ = ["start_timeline", "stop_timeline"]
