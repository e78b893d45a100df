"""What the top of a run's page in MLflow says."""

from harness.core.figures import digits, headroom_of
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.core.verdict import CAVEAT_MEANINGS
from harness.report.candidate import candidate_statements
from harness.system.text import markdown_facts, markdown_text

_MOST_CHARACTERS = 7000  # MLflow cuts a tag at 8,000


def description_of(stored: Run, can_replay: bool) -> str:
    """Returns the run's description in Markdown.

    MLflow shows only the first lines until it is asked for more.
    """
    run, parts = LoggedRun.of(stored), []
    if run.tier:
        figures = f"{digits(run.time_us)} µs by {run.best}, floor {digits(run.floor_us)} µs"
        parts.append(f"**{run.tier}, headroom {headroom_of(run)}.** {markdown_text(figures)}.")
    elif run.error:
        parts.append(f"**Failed.** {markdown_text(run.error[:500])}")
    if can_replay:
        parts.append(f"To measure it again: `harness replay {run.run_id}`")
    said = [("Notes", run.notes)]
    said += [(label, text) for label, text, _ in candidate_statements(run)]
    said += [("Waste", each) for each in run.waste]
    said += [(f"Caveat {name}", CAVEAT_MEANINGS.get(name, "")) for name in run.caveats]
    parts += markdown_facts(each for each in said if each[1])
    return "\n\n".join(parts)[:_MOST_CHARACTERS]
