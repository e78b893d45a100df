"""The harness's names for element types, and the other ways people spell them."""

from harness.system.errors import unknown

TORCH_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "float8_e4m3fn",
    "int8": "int8",
}

# A precision is what a peak is quoted for: every dtype, and two that no task's tensors have.
PRECISIONS = (*TORCH_NAMES, "tf32", "fp4")

_SPELLINGS = {
    **{torch_name: name for name, torch_name in TORCH_NAMES.items()},
    "double": "fp64",
    "float": "fp32",
    "half": "fp16",
    "float8": "fp8",
}


def _parse(text: str, known: tuple[str, ...]) -> str:
    spelling = text.strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(spelling, spelling)
    if name not in known:
        raise unknown("dtype", text, known)
    return name


def parse_dtype(text: str) -> str:
    return _parse(text, tuple(TORCH_NAMES))


def parse_precision(text: str) -> str:
    return _parse(text, PRECISIONS)
