import pytest

from harness.report.page.sweep_charts import _horizontal


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["0.01", "0.0001", "0.001"], ["0.0001", "0.001", "0.01"]),
        (["0.00313", "0.00327", "0.00009", "0.012"], ["0.0001", "0.001", "0.01"]),
    ],
)
def test_the_axis_names_the_jobs_values_unless_their_labels_would_overlap(values, labels):
    assert [label for _, label in _horizontal(values)[1]] == labels
