"""Writes what each backend follows and refuses into its page: python -m tests.changes"""

import importlib
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from torchray import TorchrayError

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- python -m tests.changes writes this table. -->\n", "<!-- The table ends here. -->\n"
# Each module with a table, its page, and the package that it needs to be imported.
PAGES = {
    "backends.motrix": ("backends/motrix.md", "torchray"),
    "backends.drake": ("backends/drake.md", "torchray"),
    "backends.tensors": ("backends/tensors.md", "torchray"),
    "integrations.unisim": ("frameworks/unisim.md", "unisim"),
    "integrations.unilab": ("frameworks/unilab.md", "unilab"),
}


def rows(module):
    return importlib.import_module(f"torchray.{module}").CHANGES


@contextmanager
def as_listed(row, name):
    """A change that is refused raises an error with this name."""
    with nullcontext() if row.followed else pytest.raises(TorchrayError, match=name):
        yield


def page(module):
    before, _, rest = (DOCS / PAGES[module][0]).read_text().partition(START)
    lines = (f"| {row.what} | {'followed' if row.followed else 'an error'} | {row.how} |\n" for row in rows(module))
    return f"{before}{START}| change | is | |\n|---|---|---|\n{''.join(lines)}\n{END}{rest.partition(END)[2]}"


if __name__ == "__main__":
    for name, (path, _) in PAGES.items():
        (DOCS / path).write_text(page(name))
