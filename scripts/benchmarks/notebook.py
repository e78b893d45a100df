"""Repeated calls of harness.bench and do_bench on rmsnorm, whose time in a run is the argument."""

import sys
import time

import torch
from triton.testing import do_bench

import harness
from harness.engine.tasks.catalogue.rmsnorm import SHAPE, library, make_inputs

inputs = make_inputs(**SHAPE, dtype=torch.bfloat16, device=torch.device("cuda"))
timers = {
    "bench": lambda: harness.bench(library, *inputs).time_us,
    "do_bench": lambda: 1e3 * do_bench(lambda: library(*inputs)),
}
for name, read in timers.items():
    for call in range(1, 5):
        started = time.monotonic()
        off_pct = 100 * (read() / float(sys.argv[1]) - 1)
        wall_ms = 1e3 * (time.monotonic() - started)
        print(f"{name}, call {call}: {wall_ms:,.0f} ms, {off_pct:+.2f}% from the run")
