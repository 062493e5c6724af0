"""Confidence intervals."""

import math

_STUDENT_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # by degrees of freedom


def student_95(degrees: int) -> float:
    """How many standard errors a 95% interval reaches to each side. Past the table, a series that is within 0.002."""
    return _STUDENT_95[degrees - 1] if degrees <= len(_STUDENT_95) else 1.96 + 2.372 / degrees + 3 / degrees**2


def share_95(hits: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share."""
    prior = 1.96**2
    margin = math.sqrt(prior * (hits * (count - hits) / count + prior / 4))
    return (hits + prior / 2 - margin) / (count + prior), (hits + prior / 2 + margin) / (count + prior)
