"""Each field of MuJoCo's model and data that changes what a ray meets or where a mount is, and what a backend does.

`python -m tests.followed` writes this table into docs/backends/followed.md.
"""

from typing import NamedTuple

BACKENDS = ("mujoco", "mjbatch", "mujoco_warp", "mujoco_warp_native")
FOLLOWED, REFUSED, FIXED, UNUSED = "followed", "refused", "cannot change", "no effect"


class Field(NamedTuple):
    owner: str  # what has a row of it; nothing, if it only acts through other fields
    verdicts: tuple[str, str, str, str]  # for each of BACKENDS
    note: str = ""


_FOLLOWED = FOLLOWED, FOLLOWED, FOLLOWED, FOLLOWED
_REFUSED = REFUSED, REFUSED, REFUSED, REFUSED
_STRUCTURE = REFUSED, FIXED, REFUSED, REFUSED
ROWS = {
    "geom_size": Field("geom", _FOLLOWED),
    "geom_pos geom_quat": Field("geom", _FOLLOWED, "MuJoCo Warp reads them for geoms on moving bodies alone."),
    "geom_xpos geom_xmat geom_xquat": Field(
        "geom", (UNUSED, UNUSED, FOLLOWED, FOLLOWED), "MuJoCo Warp places static geoms once, in `Data`."
    ),
    "geom_sameframe site_sameframe body_sameframe body_ipos body_iquat": Field(
        "", (FOLLOWED, FIXED, UNUSED, UNUSED), "MuJoCo may put a geom or a site at its body's own or inertial frame."
    ),
    "geom_dataid": Field("geom", _FOLLOWED, "Another mesh or height field of the model; -1 hides the geom."),
    "geom_rgba geom_matid mat_rgba": Field(
        "alpha",
        _FOLLOWED,
        "An alpha of 0 hides the geom. One that starts hidden everywhere and then shows is refused, unless it is in "
        "`variable_geoms`.",
    ),
    "geom_type": Field("geom", _REFUSED, "But `mjGEOM_NONE`, a variant's empty slot, hides the geom."),
    "geom_bodyid": Field("geom", _STRUCTURE),
    "geom_group": Field("geom", _REFUSED, "For any geom, since it could enter a sensor's selection."),
    "body_pos body_quat": Field(
        "body", _FOLLOWED, "In MuJoCo Warp a static body takes its mounts along, and leaves its geoms."
    ),
    "body_parentid body_mocapid body_jntnum": Field("tree", _STRUCTURE),
    "site_pos site_quat": Field("site", _FOLLOWED, "By `Mount.from_site`."),
    "site_bodyid": Field("site", _STRUCTURE),
    "cam_pos cam_quat": Field("camera", _FOLLOWED, "By `Mount.from_camera`."),
    "cam_bodyid": Field("camera", _STRUCTURE),
    "cam_mode": Field("camera", _REFUSED),
    "cam_fovy cam_intrinsic": Field("lens", _FOLLOWED, "By a camera whose lens is `Pinhole.from_camera`."),
    "cam_sensorsize cam_resolution cam_projection cam_distortion": Field("lens", _REFUSED),
    "hfield_data": Field(
        "hfield",
        (FOLLOWED, FIXED, FOLLOWED, REFUSED),
        "With the elevation, `hfield_size[2]`. Refused for a height field that no geom showed at the start.",
    ),
    "hfield_size": Field("hfield", _STRUCTURE, "Its half sizes and its base."),
    "mesh_vert mesh_face": Field("mesh", _STRUCTURE, "Each call compares 16 rows of each mesh, in turn."),
    "flexvert_xpos": Field("", (FOLLOWED, FOLLOWED, FOLLOWED, REFUSED), "Read at every call."),
    "flex_radius flex_group flex_elem flex_shell": Field("flex", _REFUSED),
}
FIELDS = {name: field for names, field in ROWS.items() for name in names.split()}
# A backend gives these as one flag for each mesh or height field, which says that it has changed.
ASSETS = tuple(name for name, field in FIELDS.items() if field.owner in ("mesh", "hfield"))


def verdict(name: str, backend: str) -> str:
    return FIELDS[name].verdicts[BACKENDS.index(backend)]
