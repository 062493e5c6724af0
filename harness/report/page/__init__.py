"""Self-contained HTML pages, built from a folder's files alone. Nothing here imports torch."""

from harness.report.page.run import write_run_report
from harness.report.page.sweep import write_sweep_report

__all__ = ["write_run_report", "write_sweep_report"]
