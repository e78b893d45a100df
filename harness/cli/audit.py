"""`harness audit`."""

import dataclasses
from argparse import Namespace

from harness.cli.arguments import Parser
from harness.core.request import Request, default_request
from harness.pipeline.audit import audit, log_audit, paths_named
from harness.pipeline.roofline import hardware_named
from harness.pipeline.run import Pipeline
from harness.report.audit import audit_csv, print_audit
from harness.report.console import print_json
from harness.report.progress import showing_progress
from harness.system.errors import BadInput


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="[PATH] TASK",
        help="a folder (default: this one), and tasks in it",
    )
    parser.add_argument("--hardware", default="h200", metavar="NAME", help="(default: h200)")
    parser.add_argument(
        "--link-gbps", type=float, metavar="R", help="for dist-* tasks (default: 50)"
    )
    parser.add_argument(
        "--timeout-s", type=float, default=30.0, metavar="N", help="for each task (default: 30)"
    )
    parser.add_argument("--quality", action="store_true", help="also find tasks that can be gamed")
    parser.add_argument(
        "--check", action="store_true", help="exit 1 if a task is too small, or has a flaw"
    )
    parser.add_argument("--log", action="store_true", help="record the audit in MLflow")
    parser.add_argument(
        "--experiment", default=Request.experiment, metavar="NAME", help="for --log"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    if arguments.json and arguments.csv:
        raise BadInput("choose one of --json and --csv.")
    hardware = hardware_named(arguments.hardware, arguments.config_dir)
    if arguments.link_gbps is not None:
        hardware = dataclasses.replace(hardware, link_gbps=arguments.link_gbps)
    request = dataclasses.replace(
        default_request(),
        hardware=hardware,
        timeout_s=arguments.timeout_s,
        experiment=arguments.experiment,
    )
    with showing_progress() as observer:
        paths = paths_named(arguments.names, request, observer)
        audited = audit(paths, request, observer, arguments.quality)
        if arguments.log:
            runs = log_audit(audited, Pipeline(observer))
        else:
            runs = [each.as_run() for each in audited]
    if arguments.json:
        print_json(runs)
    elif arguments.csv:
        print(audit_csv(runs, arguments.quality), end="")
    else:
        print_audit(runs, hardware.name, arguments.quality)
    unfit = any(each.tags.get("size") == "too_small" or "flaws" in each.tags for each in runs)
    return int((arguments.check and unfit) or any(each.status == "failed" for each in runs))
