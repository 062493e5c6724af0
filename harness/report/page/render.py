"""Renders the HTML templates. All values are escaped, and the pages load no external resources."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.errors import format_bytes
from harness.io.files import write_atomic

FORMAT_VERSION = 1
_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


def write_page(path: Path, template: str, **values: Any) -> Path:
    return write_atomic(path, _environment().get_template(template).render(version=FORMAT_VERSION, **values))


def number(value: Any) -> str:
    """Four significant digits, but every digit of a count. Anything that is not a number stays as it is."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return "\N{EN DASH}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def short(value: float) -> str:
    """A short label for an axis tick, such as 25k."""
    if 0 < abs(value) < 1e-3:
        return f"{value * 1e6:.4g}\N{MICRO SIGN}" if abs(value) >= 1e-7 else f"{value:.2g}"
    scale, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0]), (1, ""))
    return f"{value / scale:.4g}{suffix}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def rank_colour(label: str) -> str | None:
    """The class that gives "rank N" its colour, which is the same on every page."""
    return f"r{int(match[1]) % 8}" if (match := re.fullmatch(r"rank (\d+)", label)) else None


@cache
def _environment() -> Environment:
    loader = PackageLoader("harness.report.page")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "size": format_bytes, "duration": duration, "rank_colour": rank_colour}
    environment.globals["number"] = number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
