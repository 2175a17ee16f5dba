"""What a learned prior says about the tasks, in numbers and in plain words."""

from typing import Any


def diagnose(info: dict[str, Any]) -> dict[str, Any]:
    """Replace a method's `spread` in `info` by what it means, and word that in the notes.

    `spread` is the prior's variance in a row's fitted value over the noise's, and the number of
    coefficients that it comes from.
    """
    info, notes = dict(info), []
    if "spread" in info:
        ratio, coefficients = info.pop("spread")
        share, worth = ratio / (1 + ratio), coefficients / max(ratio, 1e-12)
        info |= {"between_share": share, "rows_worth": worth}
        rows = f"about {worth:.{int(worth < 10)}f} rows"
        rows = "over 1,000 rows" if worth > 1e3 else "under 0.1 rows" if worth < 0.1 else rows
        notes += [
            f"Differences between tasks make up {share:.0%} of what is unknown about a new "
            "task's row; the rest is noise.",
            f"The prior is worth {rows}: a new task fitted alone needs that many to match it.",
        ]
    if info["tasks"] == 1 and info.get("steps"):
        notes.append("With one task, nothing shows how tasks differ.")
    return info | {"notes": [*notes, *info.get("notes", [])]}
