"""The notebooks as they are stored. `jupyter execute notebooks/*.ipynb` runs them."""

import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"


@pytest.mark.parametrize("name", ["policy", "stages", "observations", "compiling", "calibration"])
def test_a_notebook_was_run_in_order_and_shows_pictures_but_no_errors_or_paths(name):
    path = FOLDER / f"{name}.ipynb"
    cells = json.loads(path.read_bytes())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [output["data"].pop("image/png") for output in outputs if "image/png" in output.get("data", {})]
    assert not [output for output in outputs if output["output_type"] == "error"]
    assert not re.findall(r"(?<![\w.])/[\w.-]+/[\w./-]+", json.dumps(outputs))
    assert path.stat().st_size < 600_000
    links = re.findall(r"\]\((\.\./[^)#]+)", "".join(line for cell in cells for line in cell["source"]))
    assert [link for link in links if not (FOLDER / link).exists()] == []
