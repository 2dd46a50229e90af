"""The `torch.distributed` back end: `init_process_group("roundel")`, after `import roundel`."""

from typing import Any

import torch.distributed as dist


def _create(options: Any, _: object) -> dist.ProcessGroup:
    from roundel._c10d.group import ProcessGroupRoundel

    return ProcessGroupRoundel(options)


def register() -> None:
    dist.Backend.register_backend("roundel", _create, extended_api=True, devices=["cpu", "cuda"])
