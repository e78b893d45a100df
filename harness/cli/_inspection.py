"""The flags of Hydra's that show the config or the application, and measure nothing."""

import json
from argparse import Namespace

from harness.cli.arguments import Parser
from harness.config.placement import split_placement
from harness.core.codec import encode
from harness.system.errors import BadInput
from harness.system.provenance import VERSION

# These follow their flag as a word of their own, which may be left out.
_CFG_KINDS = ("job", "hydra", "all")
_INFO_KINDS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def add_inspection_arguments(parser: Parser) -> None:
    def flag(*names: str, help: str) -> None:
        parser.add_argument(*names, action="store_true", help=help)

    flag("--cfg", "-c", help="print the settings: as JSON, or as YAML with job|hydra|all")
    flag("--resolve", help="with --cfg job, fill in interpolations")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg job, only this part")
    flag("--info", "-i", help=f"print what Hydra knows: {', '.join(_INFO_KINDS)}")
    flag("--version", help="print the versions")
    flag("--shell-completion", "-sc", help='eval "$(harness -sc install=bash)"')


def inspects(arguments: Namespace) -> bool:
    if (arguments.resolve or arguments.package) and not (arguments.cfg or arguments.info):
        raise BadInput("--resolve and --package go with --cfg job.")
    return any((arguments.cfg, arguments.info, arguments.version, arguments.shell_completion))


def inspect(arguments: Namespace) -> int:
    # Imported here, so that --help needs no Hydra.
    from importlib.metadata import version

    from harness.config.inspecting import complete, config_text, print_info

    kinds = _INFO_KINDS if arguments.info else _CFG_KINDS
    kind = next((word for word in arguments.overrides if word in kinds), None)
    words = [word for word in arguments.overrides if word != kind]
    if arguments.version:
        print(f"harness {VERSION}, Hydra {version('hydra-core')}")
    elif arguments.shell_completion:
        complete(words)
    elif arguments.info:
        print_info(words, arguments.config_dir, kind or "all")
    elif kind or arguments.package:
        words = [word for word in words if not word.lstrip("+").startswith("devices=")]
        how = kind or "job", arguments.package, arguments.resolve
        print(config_text(words, arguments.config_dir, *how), end="")
    else:
        _print_requests(split_placement(words)[1], arguments)
    return 0


def _print_requests(overrides: list[str], arguments: Namespace) -> None:
    from harness.config.points import points_of

    for point in points_of(overrides, arguments.multirun, arguments.config_dir):
        if point.request is None:
            raise BadInput(point.refusal)
        print(json.dumps(encode(point.request), indent=None if arguments.json else 2))
