"""Every scenario on every backend, and the table in the docs."""

import pytest

from tests import matrix
from torchray.backends import conformance


@pytest.mark.parametrize("scenario", conformance.SCENARIOS)
@pytest.mark.parametrize("backend", matrix.BACKENDS)
def test_a_cell_passes_or_is_skipped_as_the_docs_say(backend, scenario):
    for package in matrix.BACKENDS[backend]:
        pytest.importorskip(package, reason=f"{package} is not installed")
    reason = conformance.check(matrix.engine(backend), scenario)
    assert matrix.documented()[backend][scenario] == reason, "run python -m tests.matrix to write the table"
    if reason:
        pytest.skip(reason)
