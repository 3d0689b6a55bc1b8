"""Where a rank's time goes, from torch's profiler. Recording makes each call dearer, which adds to Python's share."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

PARTS = {
    "Python and simulators": "steps",
    "torch's operators": "aten::",
    "optimizer": "Optimizer.step",
    "summing": "hvdrl: sum",
    "waiting": "hvdrl: wait",
}
"""By how their ranges' names begin. Each may lie inside those before it, and is taken off them."""


class Trace:
    """The training loop calls `stepped`, as it does a `Stopwatch`'s. As many steps as are recorded pass before."""

    def __init__(self, steps: int) -> None:
        self._steps, self._calls = steps, 0
        self._profiler = torch.profiler.profile()
        self._whole = torch.profiler.record_function("steps")

    def stepped(self) -> bool:
        if self._calls == self._steps:
            self._profiler.start()
            self._whole.__enter__()
        elif self._calls == 2 * self._steps:
            self._whole.__exit__(None, None, None)
            self._profiler.stop()
        self._calls += 1
        return self._calls <= 2 * self._steps

    def shares(self) -> list[float]:
        """Of the `PARTS`."""
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(path := f"{folder}/trace.json")
            events = [event for event in json.loads(Path(path).read_text())["traceEvents"] if "dur" in event]
        whole = next(event for event in events if event["name"] == "steps")
        microseconds = np.zeros(round(whole["dur"]), int)
        for number, prefix in enumerate(PARTS.values()):
            for event in (event for event in events if event["name"].startswith(prefix)):
                start = max(event["ts"] - whole["ts"], 0)
                microseconds[round(start) : round(start + event["dur"])] = number
        return list(np.bincount(microseconds, minlength=len(PARTS)) / len(microseconds))
