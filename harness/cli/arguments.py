"""The parser, and the flags that several commands share."""

import argparse
from pathlib import Path
from typing import NoReturn

from harness.system.errors import BadInput

BY_JOB = {
    "a task": {
        "tasks": "list the built-in tasks, or show one",
        "roofline": "the floor of some FLOPs and bytes, or a device's ceilings",
    },
    "a kernel": {
        "mcp": "serve the judge to an agent, over standard input and output",
        "table": "make a gate's table of reference times from runs",
    },
    "a model": {
        "rank": "rank a model's regions by the time that can be recovered",
        "apply": "put the best kernels into a ranked model, and time it",
    },
    "compilers over time": {
        "compare": "compare two runs, two sweeps, or runs by a param",
        "history": "find when each task got slower or faster, and what changed there",
        "replay": "measure a stored run again",
        "extract": "write a run as one standalone file, for a bug report",
    },
    "a benchmark or a course": {
        "audit": "size a folder of tasks, without a GPU",
        "leaderboard": "rank entrants' kernels on a folder of tasks",
        "grade": "a CSV of candidates by step",
    },
    "stored runs": {
        "runs": "list logged runs",
        "show": "print one run or sweep",
        "report": "write one HTML page for a run, sweep, comparison or experiment",
        "ui": "open MLflow's UI with prepared views",
        "export": "write runs and their artifacts to one file",
        "import": "read runs from an export",
        "sync": "upload the journal's runs that MLflow lacks",
    },
    "this machine": {
        "doctor": "check what is present and what is missing",
        "calibrate": "measure this device's ceilings afresh",
    },
}
COMMANDS = {name: text for commands in BY_JOB.values() for name, text in commands.items()}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        summary = COMMANDS.get(command, "")
        super().__init__(
            prog=f"harness {command}".strip(),
            description=summary and f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation that works today would break when a flag is added.
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON object a line")

    def add_config_dir(self) -> None:
        self.add_argument(
            "--config-dir", "-cd", type=Path, metavar="DIR", help="a folder of your own choices"
        )
