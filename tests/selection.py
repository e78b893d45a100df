"""Which tests a run leaves out or skips."""

import re

import pytest


def without_integration(config, items):
    """Returns the tests to run. Those marked `integration` run only when they are asked for.

    Ask with that word in `-m`, or by naming their file, their id or a folder under tests/.
    """
    if re.search(r"\bintegration\b", config.getoption("markexpr")):
        return list(items)
    paths = [config.invocation_params.dir / each.partition("::")[0] for each in config.args]
    named = [
        path.resolve() for path in paths if config.rootpath / "tests" in path.resolve().parents
    ]

    def is_wanted(item):
        if not item.get_closest_marker("integration") or item.get_closest_marker("gpu"):
            return True
        return any(item.path.is_relative_to(path) for path in named)

    return list(filter(is_wanted, items))


def pytest_collection_modifyitems(config, items):
    wanted = without_integration(config, items)
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu:
        import torch

        if not torch.cuda.device_count():
            for item in on_gpu:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
