"""The harness's own benchmarks: drivers, and the tasks and programs that they measure."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
SEVEN_TASKS = "sweep=catalogue", "task=rmsnorm,swiglu,softmax,cross_entropy,topk,gemm,attention"
PLANTED_TASK = "task=file", f"task.path={FOLDER / 'planted.py'}", "incumbent=eager"
