"""`harness mcp`."""

import importlib.util
from argparse import Namespace

from harness.cli.arguments import Parser
from harness.system.errors import BadInput


def add_arguments(parser: Parser) -> None:
    parser.epilog = (
        "It speaks over standard input and output only. The code that a client sends runs with "
        "your rights."
    )
    parser.add_config_dir()


def run(arguments: Namespace) -> int:
    if not importlib.util.find_spec("mcp"):
        raise BadInput('this needs the MCP SDK. Install the extra: pip install ".[mcp]"')
    from harness.cli._serving import serve

    serve(arguments.config_dir)
    return 0
