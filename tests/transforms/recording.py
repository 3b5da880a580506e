"""Watching `cuda_graph` on a GPU, and standing in for the graph on a CPU."""

from contextlib import contextmanager

import pytest
import torch

from puremoe.kernels.runtime import ambient, graphs


class Recorder:
    """Counts captures and replays. On the CPU it also imitates them: a capture changes no input,
    and a replay reads and writes the same memory each time."""

    def __init__(self, device):
        self.device, self.record = device, graphs.capture if device.type == "cuda" else self.imitate
        self.captures = self.replays = 0
        self.is_capturing = False

    def capture(self, device, f, inputs):
        run, outputs = self.record(device, f, inputs)
        self.captures += 1

        def counted():
            self.replays += 1
            run()

        return counted, outputs

    def imitate(self, device, f, inputs):
        def record(inputs):
            self.is_capturing = True
            try:
                return f(inputs)
            finally:
                self.is_capturing = False

        def run():
            for output, value in zip(outputs, record(inputs), strict=True):
                output.data.copy_(value)

        outputs = [torch.full_like(y, 99) for y in record([x.clone() for x in inputs])]
        return run, outputs

    def tensor(self, *values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)


@contextmanager
def recorded(device):
    recorder = Recorder(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "capture", recorder.capture)
        if device.type == "cpu":
            patch.setattr(
                graphs, "can_capture", lambda d: d == device and not recorder.is_capturing
            )
            patch.setattr(graphs, "warm_up", lambda _, f: f())
            patch.setattr(ambient, "generator_states", lambda _: [])
        yield recorder


@contextmanager
def no_waits(device, enabled=True):
    """Have any wait of the host for a GPU raise."""
    if device.type != "cuda" or not enabled:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
