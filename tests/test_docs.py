"""Each page's Python blocks run, in order, as one program. `<!-- needs: a b -->` names its optional imports."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {str(page.relative_to(ROOT)): page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_the_examples_run(page, tmp_path, monkeypatch):
    for package in " ".join(re.findall(r"<!-- needs: (.*?) -->", PAGES[page])).split():
        pytest.importorskip(package, reason=f"{package} is not installed")
    monkeypatch.chdir(tmp_path)
    # The compiler imports the module of a stage that a page defines.
    monkeypatch.setitem(sys.modules, "example", ModuleType("example"))
    names = vars(sys.modules["example"])
    for block in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(compile(block, page, "exec"), names)
    assert "torchray" in names


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page])
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []
