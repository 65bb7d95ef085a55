import json
import re
import sys

import pytest

from tests.test_processes import ROOT, python
from torchray import limits


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is set from /proc")
def test_too_much_is_refused_with_its_limit_before_it_takes_memory_or_time():
    refusals = json.loads(python("-m", "tests.oversized").stdout)
    stated = re.compile(r"(limit (for a model )?is|more than the|from \d+ to|may have|at most) \d")
    assert len(refusals) > 25
    assert {name: message for name, message in refusals.items() if not stated.search(message)} == {}


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    for unit, most in limits.LIMITS.items():
        assert re.search(rf"^\| [^|]*{unit}[^|]*\| {most:,} \|", page, re.MULTILINE | re.IGNORECASE), unit
