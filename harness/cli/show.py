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
    records, stored = find_run(arguments.run_id, warn)
    if stored.is_ranking:
        publish(stored, records.points(stored), arguments.json)
    elif arguments.json:
        print_json(records.points(stored) if stored.is_sweep else [stored])
    elif stored.is_sweep:
        print_sweep(stored, records.points(stored))
    elif stored.is_summary:
        say(stored.name, "bold")
        figures = [(name, f"{value:.3g}") for name, value in sorted(stored.metrics.items())]
        print_facts([*figures, ("sweep", stored.tags.get("leaderboard", ""))])
    else:
        print_run(stored)
        facts = sorted(stored.params.items())
        facts += [(tag, stored.tags[tag]) for tag in ("sweep", "replay_of") if tag in stored.tags]
        if records.journal.has(stored.journal_id):
            facts.append(("artifacts", str(records.journal.artifacts(stored.journal_id))))
        say()
        print_facts(facts)
    return 0
