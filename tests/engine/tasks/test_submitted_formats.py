"""GPU MODE's problems, and the Solutions of FlashInfer-Bench and SOL-ExecBench."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

from harness.engine.kernels.candidates._building import prepare_imports
from harness.engine.tasks.task import Task
from tests.kit import spec_of

LISTING = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "../types.py"}
  - {"name": "reference.py", "source": "reference.py"}
tests:
  - {"rows": 3, "seed": 1}
benchmarks:
  - {"rows": 64, "seed": 2}
  - {"rows": 256, "seed": 3}
"""
REFERENCE = """
import torch
from task import input_t
def generate_input(rows, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    x = torch.randn(rows, 32, device="cuda", generator=generator)
    return x, torch.empty_like(x)
def ref_kernel(data: input_t):
    return data[1].copy_(data[0].exp())
def check_implementation(data, output):
    is_close = torch.allclose(output, ref_kernel(data), rtol=0.01)
    return {}
"""
DEFINITION = {
    "axes": {"n": {"type": "const", "value": 64}},
    "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
    "reference": "def run(x): return 3 * x",
}
MAIN = """
#include <torch/csrc/utils/pybind.h>
#include "times.h"
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("go", [](at::Tensor x) { return x.mul(times()); });
}
"""
WITH_TORCH = {
    "main.cpp": MAIN,
    "times.h": "int times();",
    "times.cpp": "int times() { return TIMES; }",
}
WITH_TVM = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
void triple(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  for (int i = 0; i < x.size(0); i++) ((float*)y.data_ptr())[i] = 3 * ((float*)x.data_ptr())[i];
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(go, triple);
"""
ON_CUDA = (
    "__global__ void triple(const float* x, float* y) { y[threadIdx.x] = 3 * x[threadIdx.x]; }"
)
CUDA_BINDINGS = {
    "torch": """
#include <ATen/ATen.h>
void go(at::Tensor x, at::Tensor y) { triple<<<1, 64>>>(x.data_ptr<float>(), y.data_ptr<float>()); }
""",
    "tvm_ffi": """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
void launch(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  triple<<<1, 64>>>((float*)x.data_ptr(), (float*)y.data_ptr());
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(go, launch);
""",
}


def write_problem(verdict="is_close, 'too far'"):
    Path("set/exp_py").mkdir(parents=True)
    Path("set/types.py").write_text("input_t = tuple\n")
    Path("set/exp_py/task.yml").write_text(LISTING)
    Path("set/exp_py/reference.py").write_text(REFERENCE.format(verdict))
    return "task=file", "task.path=set/exp_py"


def test_a_problem_is_found_and_sized_at_its_largest_benchmark(bare):
    write_problem()
    run = bare("audit", "set", "--quality", "--json").run
    assert (run["params"]["task"], run["params"]["shape.rows"]) == ("exp_py", "256")
    assert run["metrics"]["bytes"] == 2 * 256 * 32 * 4
    assert not {"flaws", "flaws.unsearched"} & set(run["tags"])


@pytest.mark.parametrize("verdict", ["is_close, 'too far'", "'' if is_close else 'too far'"])
@pytest.mark.slow
def test_its_own_check_decides(quick, verdict):
    for name, answer in {"near": "1.005 * data[0].exp()", "idle": "data[1]"}.items():
        text = f"from task import input_t\ndef custom_kernel(data: input_t): return {answer}"
        Path(f"{name}.py").write_text(text)
    kernels = "candidate=near.py", "incumbent.extra.idle=idle.py"
    tags = quick(*write_problem(verdict), *kernels).run["tags"]
    assert (tags["eager.status"], tags["candidate.status"]) == ("ok", "ok")
    assert (tags["idle.status"], tags["idle.reason"]) == ("wrong", "too far")


@pytest.fixture
def solved(quick):
    def run(entry, files, *more, **spec):
        sources = [{"path": path, "content": text} for path, text in files.items()]
        solution = {"spec": {"entry_point": entry, **spec}, "sources": sources}
        Path("solution.json").write_text(json.dumps(solution), encoding="utf-8-sig")
        Path("definition.json").write_text(json.dumps(DEFINITION))
        words = "task=file", "task.path=definition.json", "incumbent=none"
        return quick(*words, "candidate=solution.json", *more)

    return run


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        ("def go(x): return TIMES * x", {}),
        ("def go(x, y): y.copy_(TIMES * x)", {}),
        ("def go(*given): given[1].copy_(TIMES * given[0])", {"destination_passing_style": True}),
    ],
)
def test_a_python_solution_returns_its_outputs_or_writes_them(solved, function, spec):
    files = {"main.py": f"from .sizes import TIMES\n{function}", "sizes.py": "TIMES = 3"}
    assert solved("main.py::go", files, **spec).run["tags"]["candidate.status"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("is_bound", [True, False])
def test_a_solution_of_several_cpp_files_is_built_with_its_flags(solved, is_bound):
    spec = {"destination_passing_style": False, "compile_options": {"cflags": ["-DTIMES=3", "-O0"]}}
    unbound = '#include "times.h"\nat::Tensor go(at::Tensor x) { return x.mul(times()); }'
    files = WITH_TORCH if is_bound else WITH_TORCH | {"main.cpp": unbound}
    assert solved("main.cpp::go", files, **spec).run["tags"]["candidate.status"] == "ok"


@pytest.mark.slow
def test_a_solution_may_be_bound_with_tvm_ffi(solved):
    files = {"main.cpp": f"#ifdef WANTED\n{WITH_TVM}\n#endif"}
    tags = solved("main.cpp::go", files, compile_options={"cflags": ["-DWANTED"]}).run["tags"]
    assert tags["candidate.status"] == "ok", tags["candidate.reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("binding", CUDA_BINDINGS)
def test_a_solution_in_cuda_is_built_and_timed(solved, binding):
    pytest.importorskip(binding)
    files = {"main.cu": ON_CUDA + CUDA_BINDINGS[binding]}
    run = solved("main.cu::go", files, "hardware=auto", destination_passing_style=True).run
    assert run["tags"]["candidate.status"] == "ok", run["tags"]["candidate.reason"]
    assert run["metrics"]["candidate.kernels"] == 1


@pytest.mark.parametrize(
    ("entry", "words"), [("main.py", "FILE::FUNCTION"), ("a.py::go", "not among")]
)
def test_a_malformed_solution_is_refused(solved, entry, words):
    assert solved(entry, {"main.py": ""}).refused("solution.json", words)


@pytest.mark.parametrize(("card", "code"), [((9, 0), "sm_90a"), ((8, 9), "sm_89")])
def test_extensions_are_built_for_the_cards_own_instructions(monkeypatch, card, code):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 9.0+PTX")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with mock.patch("torch.cuda.get_device_capability", return_value=card):
        prepare_imports(Task({}, print, print), spec_of(), torch.device("cuda"))
    [flag] = cpp_extension._get_cuda_arch_flags()
    assert flag.endswith(f"code={code}"), os.environ["TORCH_CUDA_ARCH_LIST"]
