"""The classic recipe, without the harness: recipe.py TASK SHAPE_AS_JSON."""

import json
import sys
from pathlib import Path

import torch


def best_us(function, inputs, warmups):
    for _ in range(warmups):
        function(*inputs)
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        function(*inputs)
        end.record()
        torch.cuda.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return min(times)


sys.path[0] = str(Path(__file__).resolve().parents[2] / "harness/engine/tasks/catalogue")
task = __import__(sys.argv[1])
torch.manual_seed(7)
made = task.make_inputs(**json.loads(sys.argv[2]), dtype=torch.bfloat16, device="cuda")
compiled = torch.compile(task.reference, mode="max-autotune", dynamic=False)
print(best_us(task.reference, made, 3), best_us(compiled, made, 5))
