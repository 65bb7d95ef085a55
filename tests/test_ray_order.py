"""However the kernels group rays, each ray keeps its own result."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.conftest import Kernel
from tests.helpers import (
    CUBE_FACES,
    CUBE_VERTICES,
    close,
    data_at,
    floats,
    menagerie,
    mj_rays,
    scattered_qpos,
    state_from,
)
from torchray import HeightField, Mesh, Scene
from torchray.ops import OUTPUTS

MODEL = menagerie()
SCENE = Scene.from_mujoco(MODEL)
DATA = data_at(MODEL, scattered_qpos(MODEL, 1)[0])
EYE = (0.3, -0.9, 1.1)


def cast(kernel, origins, directions, **options):
    state = state_from([DATA])
    tensors = {"body_pos": state["body_pos"], "body_quat": state["body_quat"]}
    arguments = tensors | {"origins": floats(origins).view(1, -1, 3), "directions": floats(directions)[None]} | options
    moved = {name: value.to(kernel.device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    query = {"min_distance": 0.0, "max_distance": 20.0, "outputs": " ".join(OUTPUTS), "kernel_name": kernel.name}
    results = torch.ops.torchray.cast(*SCENE.geometry(kernel.device), **query, **moved)
    return {name: result[0].cpu() for name, result in zip(OUTPUTS, results, strict=True)}


def image(rows, columns):
    left, up = np.meshgrid(np.linspace(-2, 2, columns), np.linspace(0.7, -1, rows))
    return np.stack([left, np.ones_like(left), up], -1).reshape(-1, 3)


@pytest.mark.parametrize(
    ("rows", "columns", "hint"), [(8, 16, 16), (11, 17, 17), (9, 36, 36), (9, 36, 5), (3, 8, 10**6)]
)
def test_the_width_of_an_image_is_only_a_hint(kernel, rows, columns, hint):
    directions, far = image(rows, columns), 1 + 3 * torch.rand(1, rows * columns)
    origins = EYE + 0.05 * directions
    plain, tiled = (cast(kernel, origins, directions, far=far, columns=width) for width in (0, hint))
    assert len(plain["geom_id"].unique()) > 2
    for name in OUTPUTS:
        close(tiled[name], plain[name], 0)


@pytest.mark.parametrize(("rays", "columns"), [(1001, 0), (9000, 0), (9000, 100)])
def test_unordered_rays_agree_with_mujoco(device, rays, columns):
    directions = np.random.default_rng(rays).normal(size=(rays, 3)).astype(np.float32)
    distance, geom_id, normal = mj_rays(MODEL, DATA, EYE, directions, max_distance=20)
    bad = np.arange(5, rays, 97)
    directions[bad], distance[bad], geom_id[bad], normal[bad] = np.nan, 20, -1, 0
    hits = cast(Kernel("auto", device), EYE, directions, columns=columns)
    close(hits["distance"], distance, 1e-3)
    close(hits["geom_id"], geom_id)
    close(hits["normal"], normal, 5e-3)


@pytest.mark.parametrize("options", [{}, {"cull_backfaces": True, "min_distance": 0.7}, {"min_distance": 1.3}])
@pytest.mark.parametrize("tilt", [(0, 0, 0), (0.2, 0.1, 1.5), (1.0, 0.9, -0.8)])
def test_crowded_rays_end_exactly_as_lone_ones_do(device, options, tilt):
    rng = np.random.default_rng(0)
    # Doubled faces and doubled geoms make ties of both kinds.
    cube = Mesh(0.4 * CUBE_VERTICES, np.r_[CUBE_FACES, CUBE_FACES[::-1]])
    hills = HeightField(0.3 * rng.random((9, 9)), half_size=(2, 2))
    pos = [(0.2, 0.4, 0.8), (0.2, 0.4, 0.8), (0, 0, 0), (0, 0, 0), (1.4, -0.6, 0.8)]
    geometry = Scene.from_arrays([cube, cube, hills, hills, cube], pos=pos).geometry(device)
    directions = floats(Rotation.from_rotvec(tilt).apply(image(48, 64))).to(device)
    query = {"min_distance": 0.0, "max_distance": 20.0, "outputs": " ".join(OUTPUTS)} | options
    crowded, lone = (
        torch.ops.torchray.cast(*geometry, None, None, floats([[EYE]]).to(device), rays, **query)
        for rays in (directions[None], directions[:, None])
    )
    assert crowded[1].sum() > 100
    for together, alone in zip(crowded, lone, strict=True):
        assert torch.equal(together[0], alone[:, 0])


def test_a_frame_can_keep_its_heading_alone(kernel):
    yaws, tilts = [0.3, 2.5, -3.1, 1.0, -2.0], [(0.4, 0.2), (-1.0, 2.0), (0, 0), (np.pi / 2, 0), (-np.pi / 2, 0)]
    full = Rotation.from_euler("ZYX", np.c_[yaws, tilts])
    level = Rotation.from_euler("Z", np.array(yaws)[:, None])
    directions, pos = image(4, 9), floats([[EYE] * len(yaws)])
    turned, expected = (
        cast(kernel, (0.1, 0.2, 0.3), directions, frame_pos=pos, frame_quat=3 * floats(quat)[None], heading=heading)
        for quat, heading in ((full.as_quat(scalar_first=True), True), (level.as_quat(scalar_first=True), False))
    )
    close(turned["point"], expected["point"], 1e-3)
    close(turned["geom_id"], expected["geom_id"])
