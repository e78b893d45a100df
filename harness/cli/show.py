"""`harness show`."""

from argparse import Namespace

from harness.cli._ranking import publish
from harness.cli.arguments import Parser
from harness.report.console import print_facts, print_json, say
from harness.report.listing import print_sweep
from harness.report.progress import warn
from harness.report.verdict import print_run
from harness.tracking.finding import find_run


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_id", metavar="RUN_ID", help="an id, or the start of one")
    parser.add_json()


def run(arguments: Namespace) -> int:
    records, found = find_run(arguments.run_id, warn)
    if found.is_ranking:
        publish(found, records.points(found), arguments.json)
    elif arguments.json:
        print_json(records.points(found) if found.is_sweep else [found])
    elif found.is_sweep:
        print_sweep(found, records.points(found))
    elif found.is_summary:
        say(found.name, "bold")
        figures = [(name, f"{value:.3g}") for name, value in sorted(found.metrics.items())]
        print_facts([*figures, ("sweep", found.tags.get("leaderboard", ""))])
    else:
        print_run(found)
        facts = sorted(found.params.items())
        facts += [(tag, found.tags[tag]) for tag in ("sweep", "replay_of") if tag in found.tags]
        if records.journal.has(found.journal_id):
            facts.append(("artifacts", str(records.journal.artifacts(found.journal_id))))
        say()
        print_facts(facts)
    return 0
