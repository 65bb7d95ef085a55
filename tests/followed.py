"""Writes the tables of what MuJoCo's family follows into the docs: python -m tests.followed"""

import inspect
import re
from pathlib import Path

from torchray.backends.mujoco_world.fields import BACKENDS, FIELDS, ROWS, verdict

PAGE = Path(__file__).parent.parent / "docs" / "backends" / "followed.md"
END = "<!-- The table ends here. -->\n"
GEOMETRIC = ("geom_", "mesh_", "hfield_", "flex_", "site_", "cam_", "mat_", "body_")
# The other fields of those families, and why no backend watches them.
UNWATCHED = {
    "Contact and dynamics": r"(geom|flex|body)_(adhesion\w*|conaffinity|condim|contype|friction|gap|margin|priority"
    r"|sol\w+|fluid|surfacevel|plugin|user)|body_(gravcomp|inertia|invweight0|mass|subtreemass|simple)"
    r"|flex_(activelayers|bending|damping|edge\w*|elem(edge|layer)|evpair|internal|ipc|passive|plasticmode|rigid"
    r"|selfcollide|stiffness|vert(edge|metric)|yield|cagediag|size)|(site|cam)_user",
    "Appearance, and sites as shapes": r"mat_\w+|\w+texcoord|mesh_(face)?normal|geom_castshadow"
    r"|flex_(flatskin|matid|rgba)|site_(dataid|group|matid|rgba|size|type)|cam_(ipd|output)",
    "Tracking cameras, which no mount takes": r"cam_(mat0|pos0|poscom0|targetbodyid)",
    "The compiler's layout, bounds and records": r"\w+(adr|num)|hfield_n(row|col)|body_(root|tree|weld)id|flex_dim"
    r"|geom_(aabb|rbound)|mesh_(extrema|graph|hull\w+|poly\w+|pos|quat|scale)",
    "What reaches rays through `flexvert_xpos`": r"flex_(cellempty|centered|interp|node\w*"
    r"|vert(0|bodyid|cell|node|weight)?)",
}


def is_classified(name):
    return name in FIELDS or any(re.fullmatch(pattern, name) for pattern in UNWATCHED.values())


def _table(*rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def fields_table():
    rows = ([_code(names.split()), *field.verdicts, field.note] for names, field in ROWS.items())
    return _table(["field", *(f"`{backend}`" for backend in BACKENDS), "note"], *rows)


def mjlab_events():
    """Each randomisation function of mjlab, and the model's fields that it writes."""
    from mjlab.envs.mdp import dr

    return {
        name: getattr(function, "model_fields", ()) for name, function in inspect.getmembers(dr, inspect.isfunction)
    }


def events_table():
    by_verdict = {}
    for event, fields in mjlab_events().items():
        verdicts = {verdict(name, "mujoco_warp") for name in fields if name in FIELDS}
        worst = next((word for word in ("refused", "followed") if word in verdicts), "no effect on rays or mounts")
        by_verdict.setdefault(worst, []).append(event)
    return _table(["", "`mjlab.envs.mdp.dr`"], *([word, _code(events)] for word, events in sorted(by_verdict.items())))


def split(name):
    """The page before the table of this name, the table, and the page after it."""
    start = f"<!-- python -m tests.followed writes this table of {name}. -->\n"
    before, _, rest = PAGE.read_text().partition(start)
    table, _, after = rest.partition(END)
    return before + start, table, END + after


if __name__ == "__main__":
    for name, make in (("fields", fields_table), ("events", events_table)):
        before, _, after = split(name)
        PAGE.write_text(before + make() + after)
