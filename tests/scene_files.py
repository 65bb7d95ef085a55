"""An independent reading of what a file should hold: MuJoCo's primitives, met by rays in each one's own frame."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

import torchray
from tests import zoo
from tests.helpers import close, floats

RAYS = zoo.rays(400)
RAYS[1][:] /= np.linalg.norm(RAYS[1], axis=1, keepdims=True)
Y_UP = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
# The L-shaped prism with whole sides and caps. The caps start at a corner that does not see all of them.
POLYGONS = [[2, 1, 0, 5, 4, 3], [8, 9, 10, 11, 6, 7], *([i, (i + 1) % 6, (i + 1) % 6 + 6, i + 6] for i in range(6))]
OBJ = zoo.obj_text(zoo.ELL_VERTICES, POLYGONS)


def at(pos=(0, 0, 0), rpy=(0, 0, 0), scale=1):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", rpy).as_matrix() * scale, pos
    return matrix


def words(values):
    return " ".join(map(str, np.ravel(values)))


def saved(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def _distances(matrix, kind, size=None):
    if kind == "ell":
        halves = (1, 0.5, 0.5), (0.5, 1, 0.5)
        return np.min([_distances(matrix @ at(half), "box", half) for half in halves], 0)
    back, shape = np.linalg.inv(matrix), getattr(mujoco.mjtGeom, f"mjGEOM_{kind.upper()}")
    place = np.zeros(3), np.eye(3).ravel(), np.resize(np.array(size, float), 3)
    rays = zip(RAYS[0] @ back[:3, :3].T + back[:3, 3], RAYS[1] @ back[:3, :3].T, strict=True)
    found = np.array([mujoco.mju_rayGeom(*place, origin, direction, shape) for origin, direction in rays])
    return np.where((found < 0) | (found > 20), 20, found)


def hits(scene, poses=None, **options):
    """With the bodies at rest, unless `poses` [bodies, 7] are given."""
    layout = {"bodies": scene.body_names, "quat_order": "wxyz"}
    source = (scene.rest_poses if poses is None else floats(poses))[None]
    backend = torchray.backends.create("tensors", scene=scene, source=source, **layout)
    state = backend.poses().update({"origins": floats(RAYS[0])[None], "directions": floats(RAYS[1])[None]})
    outputs = ("distance",) if options else ("distance", "geom_id")
    return torchray.RayCast(backend.scene, max_distance=20, cull_backfaces=True, outputs=outputs, **options)(state)[0]


def assert_shows(scene, expected, poses=None):
    """`expected` maps the selected geoms' names to a matrix, a kind and a size, or to a list of such parts."""
    parts = [each if isinstance(each, list) else [each] for each in expected.values()]
    distances = np.array([np.min([_distances(*part) for part in each], 0) for each in parts])
    found, names = hits(scene, poses), np.array([*scene.geom_names, ""])
    assert sorted(names[:-1][scene.selected.numpy()]) == sorted(expected)
    nearest = np.where(distances.min(0) < 20, np.array(list(expected))[distances.argmin(0)], "")
    assert set(nearest) >= set(expected), "no ray would see one of them"
    close(found["distance"], distances.min(0), 2e-4)
    assert names[found["geom_id"].numpy()].tolist() == nearest.tolist()
