"""Writes the task file for `task=hf` and `task=timm`, so that a model is stored like any task.

Each other module here is the start of such a file. What is particular to the model is added at its
end. A config is added whole, so a replay needs no hub.
"""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.system.errors import BadInput, explain, unknown
from harness.system.files import read_text, write_atomically

LEFT_OUT = "_LEFT_OUT"  # in the file: a warning for each way in which it is not the served model
_LONGEST = 4096
_NO_CODE = "it brings code of its own. Read that code, then add task.remote_code=true."


def file_of(task: str) -> str:
    return f"{task}_model.py"


def model_sources(asked: TaskRequest) -> Sources:
    assert asked.model
    settings = _of_hf(asked, asked.model) if asked.name == "hf" else _of_timm(asked, asked.model)
    file = file_of(asked.name)
    lines = [f"{name} = {value!r}\n" for name, value in (settings | {"PHASE": asked.phase}).items()]
    start = Path(__file__).with_name(file).read_text(encoding="utf-8")
    return Sources(file, {file: f"{start}\n\n{''.join(lines)}"})


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        cure = f"Install the extra [{extra}], or add 'env.packages=[{name}]'"
        if "torchvision" in str(error):
            cure = f"Install the torchvision that is built for torch {torch.__version__}"
        raise BadInput(f"task={extra} needs {name} ({explain(error, 200)}). {cure}.") from error


def _of_hf(asked: TaskRequest, name: str) -> dict[str, Any]:
    library = _library("transformers", "hf")
    if Path(name).is_absolute() and not Path(name, "config.json").is_file():
        raise BadInput(f"task.model={name} is no folder with a config.json.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            is_copied = Path(name).is_absolute() and not asked.remote_code
            if is_copied:  # transformers cannot read past a byte-order mark
                write_atomically(Path(folder, "config.json"), read_text(Path(name, "config.json")))
            where = folder if is_copied else name
            config = library.AutoConfig.from_pretrained(where, trust_remote_code=asked.remote_code)
    except Exception as error:
        cause = _NO_CODE if "trust_remote_code" in str(error) else explain(error, 300)
        cause = cause.replace(folder, name)
        raise BadInput(f"task.model={name}: {' '.join(cause.split())}") from error
    text = config.get_text_config()
    positions = min(getattr(text, "max_position_embeddings", None) or _LONGEST, _LONGEST)
    seq = 2 ** (positions.bit_length() - 1)
    if not hasattr(text, "vocab_size"):
        shape, cpu_shape = {"batch": 128}, {"batch": 2}
    else:
        batch = 32 if asked.phase == "decode" else 1
        shape = {"batch": batch, "seq": seq if asked.phase == "prefill" else min(seq, 1024)}
        cpu_shape = {"batch": min(batch, 2), "seq": min(seq, 128)}
    return {
        "CONFIG": json.dumps(config.to_dict() | {"_name_or_path": ""}),
        "REMOTE_CODE": name if asked.remote_code else "",
        LEFT_OUT: _left_out(library, config),
        "SHAPE": shape,
        "CPU_SHAPE": cpu_shape,
    }


def _left_out(library: Any, config: Any) -> tuple[str, ...]:
    warnings: list[str] = []
    for part in (config, config.get_text_config()):
        if (asked := getattr(part, "quantization_config", None)) and not warnings:
            method = dict(asked).get("quant_method", "unnamed")
            warnings.append(
                f"The config asks for quantised weights ({method}), and the model is built without "
                "that, in task.dtype. Its bytes, floors and times are not those of the served "
                "model. Load that one yourself, and give it to harness.rank()."
            )
    makers = [getattr(library, name, None) for name in config.architectures or ()]
    if any(each and each.can_generate() and each.main_input_name == "input_ids" for each in makers):
        warnings += [
            f"The model is given text alone, so its {kind} tower does not run."
            for kind in ("vision", "audio")
            if getattr(config, f"{kind}_config", None)
        ]
    return tuple(warnings)


def _of_timm(asked: TaskRequest, name: str) -> dict[str, Any]:
    library = _library("timm", "timm")
    if asked.phase == "decode" or asked.remote_code:
        raise BadInput("timm's models take neither task.phase=decode nor task.remote_code.")
    name = name.removeprefix("timm/")
    if not library.is_model(name):
        raise unknown("timm model", name, library.list_models())
    return {"MODEL": name, "SHAPE": {"batch": 128}, "CPU_SHAPE": {"batch": 2}}
