"""Runs the behaviour matrix and writes its table into the docs: python -m tests.matrix"""

import importlib
import re
from pathlib import Path

from torchray.backends import conformance

PAGE = Path(__file__).parent.parent / "docs" / "backends.md"
START, END = "<!-- python -m tests.matrix writes this table. -->\n", "<!-- The table ends here. -->\n"
# The packages that each backend's engine needs.
BACKENDS = {
    "mujoco": (),
    "mjbatch": ("mjbatch",),
    "mujoco_warp": ("mujoco_warp",),
    "mujoco_warp_native": ("mujoco_warp",),
    "motrix": ("motrixsim",),
    "drake": ("pydrake",),
    "tensors": ("newton",),
    "static_map": ("trimesh",),
}


def engine(backend):
    return importlib.import_module(f"tests.simulators.{backend}").Engine


def cell(number, reason):
    return f"{'refused' if reason.startswith(conformance.REFUSED) else 'skipped'} ({number})"


def table(outcomes):
    reasons = list(dict.fromkeys(reason for row in outcomes.values() for reason in row.values() if reason))
    rows = [["backend", *conformance.SCENARIOS], ["---"] * (1 + len(conformance.SCENARIOS))]
    for backend, row in outcomes.items():
        cells = (cell(reasons.index(reason) + 1, reason) if reason else "passes" for reason in row.values())
        rows.append([f"`{backend}`", *cells])
    notes = "".join(f"{number}. {reason}\n" for number, reason in enumerate(reasons, 1))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" + notes + "\n"


def documented():
    text = PAGE.read_text().partition(START)[2].partition(END)[0]
    reasons = {cell(number, reason): reason for number, reason in re.findall(r"^(\d+)\. (.*)$", text, re.MULTILINE)}
    header, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|"))
    return {
        row[0].strip("`"): {
            name: None if text == "passes" else reasons[text] for name, text in zip(header[1:], row[1:], strict=True)
        }
        for row in rows
    }


if __name__ == "__main__":
    outcomes = {
        name: {each: conformance.check(engine(name), each) for each in conformance.SCENARIOS} for name in BACKENDS
    }
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + table(outcomes) + END + rest.partition(END)[2])
