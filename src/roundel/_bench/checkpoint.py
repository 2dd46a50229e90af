"""`roundel bench checkpoint`: how long a save holds up training, beside PyTorch's own ways."""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from roundel import checkpoint
from roundel._bench import harness, report
from roundel._launch.arguments import number

_WIDTH = 2048
_LAYER_BYTES = 3 * 4 * _WIDTH**2  # A float32 weight, and AdamW's two moments.
Save = Callable[[Path], Any]  # Returns a future or a handle, if it goes on in the background.


class Times(NamedTuple):
    wait: float  # What the save and the next step take, beyond a usual step.
    written: float  # From the call until the files are complete.
    slowdown: float  # Of the further steps until then, or 0 if there are none.


def register(benchmarks: Any) -> None:
    about = "the time that saving a model and AdamW's state takes from the training loop"
    parser = benchmarks.add_parser("checkpoint", help=about, description=about)
    parser.add_argument("--device", help="(default cuda if there is one, else cpu)")
    parser.add_argument(
        "--gigabytes", type=number(float, 0), metavar="X", help="(default 4.8 on a GPU, else 1)"
    )
    parser.add_argument(
        "--batch", type=harness.positive, metavar="N", help="rows (default 2048 on a GPU, else 8)"
    )
    parser.add_argument(
        "--turns", type=harness.positive, default=3, metavar="N", help="after the first (default 3)"
    )
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    gigabytes, batch = (4.8, 2048) if device.type == "cuda" else (1, 8)
    layers = max(1, round((arguments.gigabytes or gigabytes) * 1e9 / _LAYER_BYTES))
    training = Training(layers, arguments.batch or batch, device)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        results = measure(training, Path(folder), arguments.turns)
    columns = ["", "loop waits", "the first time", "until written", "steps meanwhile"]
    rows = [
        [
            row["name"],
            *(report.duration(max(row[key], 0)) for key in ("wait", "first_wait", "written")),
            f"{row['slowdown']:.2f} x as long" if row["slowdown"] else "-",
        ]
        for row in results
    ]
    title = f"saving {layers * _LAYER_BYTES / 1e9:.2f} GB from {device}"
    report.show(arguments, title, columns, rows, results)
    return 0


class Training:
    def __init__(self, layers: int, batch: int, device: torch.device) -> None:
        with device:
            self.model = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(layers))
            self._inputs = torch.randn(batch, _WIDTH)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def step(self) -> float:
        """Seconds for a step, until the device has finished it."""
        began = time.perf_counter()
        self.optimizer.zero_grad(set_to_none=False)
        torch.stack([layer(self._inputs).square().mean() for layer in self.model]).sum().backward()
        self.optimizer.step()
        if self._inputs.is_cuda:
            torch.cuda.current_stream(self._inputs.device).synchronize()
        return time.perf_counter() - began

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


def measure(training: Training, folder: Path, turns: int) -> list[dict[str, Any]]:
    """The contenders take turns. The first turn, which allocates memory, is reported apart."""
    from torch.distributed.checkpoint.state_dict_saver import async_save

    warnings.filterwarnings("ignore", "torch.distributed is")  # It is "not initialized".
    both = training.model, training.optimizer
    contenders: dict[str, Save] = {
        "Roundel, wait=False": lambda path: checkpoint.save(path, *both, wait=False),
        "dcp.async_save": lambda path: async_save(training.state(), checkpoint_id=path),
        "Roundel": lambda path: checkpoint.save(path, *both),
        "torch.save (no fsync)": lambda path: torch.save(training.state(), path),
    }
    training.step()
    found: dict[str, list[Times]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(1 + turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            (place := folder / "turn").mkdir()
            found[name].append(_time_one(training, contenders[name], place / "saved"))
            shutil.rmtree(place)
    results = []
    for name, (first, *later) in found.items():
        medians = Times(*map(statistics.median, zip(*later, strict=True)))
        results.append({"name": name, "first_wait": first.wait, **medians._asdict()})
    return results


def _time_one(training: Training, save: Save, path: Path) -> Times:
    usual = statistics.median(training.step() for _ in range(3))
    began = time.perf_counter()
    handle = save(path)
    written = time.perf_counter() - began
    wait = written + training.step() - usual
    meanwhile = []
    if handle:
        while not handle.done():
            meanwhile.append(training.step())
        written = time.perf_counter() - began
        handle.result() if hasattr(handle, "result") else handle.wait()
    return Times(wait, written, statistics.fmean(meanwhile or [0]) / usual)
