"""What a run's last lines say of its time."""

from harness.diag.stragglers.bottleneck import bottleneck_message
from harness.diag.wall_time import PARTS, read_wall_time
from harness.io.run_folder import RunFolder
from harness.report.page.ranks import Stragglers, read_stragglers
from harness.report.page.render import duration
from harness.report.page.run_data import Problems


def closing_fields(folder: RunFolder) -> dict[str, str]:
    """A file that cannot be read is left out here, and named on the run's page."""
    read, path, fields = Problems().read, folder.diag.stragglers, {}
    if seconds := read(folder.wall_time, lambda: read_wall_time(folder), {}):
        total = sum(seconds.values())
        parts = (f"{PARTS[part]} {duration(each)} ({each / total:.0%})" for part, each in seconds.items() if each)
        fields["Wall time"] = f"{duration(total)}: {', '.join(parts)}"
    if bottleneck := read(path, lambda: read_stragglers(path), Stragglers()).bottleneck:
        fields["Bottleneck"] = bottleneck_message(bottleneck)
    return fields
