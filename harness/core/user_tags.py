"""The tags that a user sets with `tags.NAME=`, beside the harness's own."""

import re

from harness.system.errors import BadInput

# A name that is free stays free. The harness's later tags have a dot in their name or, like
# `patterns` and `waste`, give way to a user's.
_OWN = (
    *("arguments", "audit", "baseline", "best", "bound", "calibration", "caveats", "ceilings"),
    *("compiler", "entrant", "error", "flaws", "former_ids", "gate", "journal_id", "kind"),
    *("leaderboard", "likely_tier", "mixed_code", "notes", "point", "refused", "replay_of", "size"),
    *("status", "sweep", "tier", "torch_best", "torch_tier", "unit", "untried", "warnings", "why"),
    *("modules", "work"),
)
_LONGEST_TEXT = 4000


def is_users(tag: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]{0,99}", tag, re.ASCII)) and tag not in _OWN


def require_user_tags(tags: dict[str, str], notes: str | None) -> None:
    for name in tags:
        if name in _OWN:
            raise BadInput(
                f"the harness sets the tag {name} itself. Give tags.{name} another name."
            )
        if not is_users(name):
            raise BadInput(f"{name!r} in tags is not a name. Use letters, digits, _ and -.")
    for key, text in {"notes": notes, **{f"tags.{k}": v for k, v in tags.items()}}.items():
        if len(text or "") > _LONGEST_TEXT:
            raise BadInput(f"{key} must be at most {_LONGEST_TEXT:,} characters long.")
