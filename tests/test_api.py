"""The public API is frozen. A line of api.txt may gain an option with a default; nothing in it may go or change."""

import pytest

from tests import api


@pytest.mark.parametrize("section", api.SECTIONS)
def test_the_api_is_as_recorded(section):
    if package := api.MODULES.get(section):
        pytest.importorskip(package, reason=f"{package} is not installed")
    assert list(api.SECTIONS[section]()) == api.recorded()[section]
