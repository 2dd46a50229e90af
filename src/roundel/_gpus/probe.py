"""The program that `peers` starts: `probe SECONDS SOURCE,TARGET ...` prints a verdict per pair."""

import faulthandler
import json
import sys
from collections.abc import Sequence

import torch

# Small and large copies take different routes through the hardware.
_SIZES = (1, 4099, 16 * 2**20 + 3)


def check(source: torch.device, target: torch.device) -> dict[str, object]:
    direct = source.type == target.type == "cuda" and source != target
    direct = direct and torch.cuda.can_device_access_peer(source.index, target.index)
    for size in _SIZES:
        sent = torch.randint(256, [size], dtype=torch.uint8)
        received = sent.bitwise_not().to(target)  # So that a lost write cannot pass by chance.
        received.copy_(sent.to(source))
        if wrong := int(received.cpu().ne(sent).sum()):
            return {"direct": direct, "problem": f"{wrong:,} of {size:,} bytes arrived wrong"}
    return {"direct": direct, "problem": None}


def main(arguments: Sequence[str]) -> None:
    seconds, *pairs = arguments
    for pair in pairs:
        faulthandler.dump_traceback_later(float(seconds), exit=True)  # It needs no GIL.
        print("verdict", json.dumps(check(*map(torch.device, pair.split(",")))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
