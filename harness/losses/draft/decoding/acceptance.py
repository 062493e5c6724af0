"""What the rounds of real decoding say about a draft."""

from collections.abc import Sequence

from harness.engine.findings import Table
from harness.losses.draft.decoding.decoder import Round


def accepted_length(rounds: Sequence[Round]) -> float:
    """Tokens committed per round. An answer's first token comes from no round, and is not counted."""
    return sum(each.committed for each in rounds) / len(rounds)


def by_position(rounds: Sequence[Round]) -> Table:
    """`survival` is among the rounds that offered a depth, `conditional` among those of them that got that far."""
    rows = []
    for depth in range(1, max(each.verified for each in rounds) + 1):
        offered = [each for each in rounds if each.verified >= depth]
        reached = sum(each.accepted >= depth - 1 for each in offered)
        accepted = sum(each.accepted >= depth for each in offered)
        rows.append(
            {
                "position": depth,
                "proposed": len(offered),
                "accepted": accepted,
                "survival": accepted / len(offered),
                "conditional": accepted / reached if reached else None,
            }
        )
    return rows
