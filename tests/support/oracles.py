import os
from pathlib import Path

ORACLES = Path(os.environ.get("HARNESS_ORACLES") or Path(__file__).parents[1] / "oracles" / "data")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
