"""Makes a task file of a KernelBench problem, whose two functions for inputs were renamed."""

from typing import Any

import torch


def make_inputs(*, dtype: torch.dtype, device: torch.device) -> list[Any]:
    def converted(value: Any) -> Any:
        is_float = torch.is_tensor(value) and value.is_floating_point()
        wanted = dtype != torch.float32 and (is_float or isinstance(value, torch.nn.Module))
        return value.to(dtype) if wanted else value

    task = globals()
    model = task["Model"](*task["problem_init_inputs"]())
    return [converted(each) for each in (model, *task["problem_inputs"]())]


def reference(model: torch.nn.Module, *inputs: Any) -> Any:
    return model(*inputs)
