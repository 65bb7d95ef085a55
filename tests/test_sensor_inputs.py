"""What a sensor adds to a kernel's query: a mount, a lens, jitter, and points in a frame of their own."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from scipy.special import ndtri

from tests.helpers import close, floats, grid_mesh
from torchray import Scene
from torchray.kernels import load_kernel
from torchray.ops import OUTPUTS
from torchray_kernels import hashing
from torchray_kernels.query import Hits, Poses, Rays

# Rays start inside a cube with these half extents, so each meets a wall at a distance with a closed form.
ROOM = 4.0
ENVS = 3
UNWRITTEN = 7
AHEAD = [[[1, 0, 0, 1, 0, 0]]]


def room():
    return Scene.from_arrays(["box"], size=[(ROOM,) * 3])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def image(rows, columns, reach=0.8):
    left, up = np.meshgrid(np.linspace(reach, -reach, columns), np.linspace(reach, -reach, rows))
    return np.stack([np.ones_like(left), left, up], -1).reshape(1, -1, 3)


def matrices(quat):
    return Rotation.from_quat(quat.reshape(-1, 4), scalar_first=True).as_matrix().reshape(*quat.shape[:-1], 3, 3)


def random_poses(rng, *shape):
    return np.concatenate([rng.uniform(-0.5, 0.5, (*shape, 3)), unit(rng.normal(size=(*shape, 4)))], -1)


def random_frames(rng, frames=1):
    body = random_poses(rng, ENVS, frames)
    mount = np.concatenate([random_poses(rng, ENVS, frames), rng.uniform(-0.5, 0.5, (ENVS, frames, 3))], -1)
    return {"frame_pos": body[..., :3], "frame_quat": body[..., 3:], "mount": mount}


def random_lens(rng):
    bend, axis = (rng.uniform(-0.2, 0.2, (ENVS, 1, 3)) + np.eye(3)[0] for _ in range(2))
    return np.concatenate([bend, unit(axis)], -1)


def random_key(rng):
    return rng.integers(-(2**31), 2**31, (ENVS, 1, 2), dtype=np.int32)


def spaced(values, device):
    """A view with no stride of 1, and its axes reversed in memory."""
    tensor = torch.tensor(values, dtype=torch.float32 if values.dtype == float else None, device=device)
    backwards = tuple(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(backwards)] * 2, -1)[..., 0].permute(backwards)


def trace(kernel, scene=None, outputs=("distance", "hit", "point", "normal"), envs=ENVS, **fields):
    """The outputs as NumPy, with vectors along the last axis."""
    defaults = {"origins": np.zeros((1, 1, 3)), "min_distance": 0.0, "max_distance": 20.0}
    parts = (defaults | fields).items()
    rays = Rays(**{name: spaced(v, kernel.device) if isinstance(v, np.ndarray) else v for name, v in parts})
    count, hits = rays.frames * max(rays.origins.shape[1], rays.directions.shape[1]), {}
    for name in outputs:
        dtype, tail = OUTPUTS[name]
        shape = (envs, *tail, count) if rays.planar else (envs, count, *tail)
        hits[name] = torch.full(shape, UNWRITTEN, device=kernel.device).to(dtype)
    geometry = (scene or room()).geometry()
    geometry = geometry._make(part.to(kernel.device) for part in geometry)
    load_kernel(kernel.name, kernel.device).trace(geometry, rays, Poses(), Hits(**hits))
    return {name: (part.movedim(1, -1) if rays.planar else part).cpu().numpy() for name, part in hits.items()}


def errors_of(key, frames, rays):
    bits = hashing.bits(torch.tensor(key[:, 0]), hashing.scattered(0, 6 * frames * rays, torch.device("cpu")))
    # The uniform number is a float32, which matters in the tails.
    uniform = (bits.numpy().astype(np.float32) * np.float32(hashing.TO_UNIT)).astype(float)
    return ndtri((1 + uniform) / 2).reshape(len(key), frames, rays, 6)


def true_rays(query):
    """Origins and directions in the world [envs, frames * rays, 3], and their cosines."""
    frames, cosine = query["mount"].shape[1], 1.0
    origin, direction = query.get("origins", np.zeros((1, 1, 3))), unit(query["directions"])
    if "lens" in query:
        zoom, centre, axis = np.split(query["lens"], [1, 3], -1)
        bent = zoom * direction[..., 1:] + centre * direction[..., :1]
        direction = unit(np.concatenate([np.broadcast_to(direction[..., :1], (*bent.shape[:2], 1)), bent], -1))
        cosine = (direction * axis).sum(-1)
    origin, direction = (part[:, None] for part in np.broadcast_arrays(origin, direction))
    if "key" in query:
        errors = errors_of(query["key"], frames, origin.shape[2])
        origin = origin + query["origin_jitter"] * errors[..., :3]
        direction = unit(direction + query["direction_jitter"] * errors[..., 3:])
    body, (within, quat, shift) = matrices(query["frame_quat"]), np.split(query["mount"], [3, 7], -1)
    position, turn = query["frame_pos"] + (body @ within[..., None])[..., 0] + shift, body @ matrices(quat)
    if query.get("heading"):
        yaw = np.arctan2(turn[..., 1, 0], turn[..., 0, 0])
        turn = Rotation.from_rotvec(yaw.reshape(-1, 1) * [0, 0, 1]).as_matrix().reshape(turn.shape)
    turn = turn.swapaxes(-1, -2)
    return (origin @ turn + position[:, :, None]).reshape(ENVS, -1, 3), (direction @ turn).reshape(ENVS, -1, 3), cosine


def expected(query):
    origin, direction, cosine = true_rays(query)
    walls = (np.copysign(ROOM, direction) - origin) / direction
    distance, far = walls.min(-1), query.get("max_distance", 20.0)
    bounded = distance * (cosine if query.get("depth_limits") else 1)
    hit = (query.get("min_distance", 0) <= bounded) & (bounded <= far) & (distance <= query.get("far", np.inf))
    point = origin + np.where(hit, distance, far)[..., None] * direction
    measured = distance * (cosine if query.get("depth") else 1)
    if "point_frame" in query:
        given, frame = unit(query["directions"]), query["point_frame"]
        along = np.where(hit, measured / (given[..., 0] if query.get("depth") else 1), far)
        point = query.get("origins", 0) + along[..., None] * given
        point = point @ matrices(frame[:, 0, 3:]).swapaxes(-1, -2) + frame[..., :3]
    return {
        "distance": np.where(hit, measured * query.get("gain", 1) + query.get("offset", 0), far),
        "hit": hit,
        "point": point,
        "normal": -np.sign(direction) * np.eye(3)[walls.argmin(-1)] * hit[..., None],
    }


def check(kernel, query, **options):
    found, wanted = trace(kernel, **options, **query), expected(query)
    for name, values in found.items():
        close(values, wanted[name], 5e-5)
    return found


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("heading", [False, True])
def test_rays_leave_from_each_frames_mount(kernel, rng, heading):
    pattern = {"origins": rng.uniform(-0.3, 0.3, (1, 21, 3)), "directions": rng.normal(size=(1, 21, 3))}
    check(kernel, pattern | random_frames(rng, 2) | {"heading": heading})


def test_one_body_may_carry_several_mounts(kernel, rng):
    check(kernel, random_frames(rng) | {"directions": image(3, 3), "mount": random_frames(rng, 4)["mount"][:1]})


@pytest.mark.parametrize("depth", [False, True])
@pytest.mark.parametrize("depth_limits", [False, True])
def test_a_lens_bends_rays_and_its_cosine_scales_distances_and_limits(kernel, rng, depth, depth_limits):
    lens = {"lens": random_lens(rng), "depth": depth, "depth_limits": depth_limits}
    noise = {"gain": rng.uniform(0.9, 1.1, (ENVS, 70)), "offset": rng.uniform(-1, 1, (1, 70))}
    limits = {"min_distance": 3.6, "max_distance": 4.5, "far": rng.uniform(4, 9, (ENVS, 70))}
    found = check(kernel, {"directions": 3 * image(7, 10)} | random_frames(rng) | lens | noise | limits)
    assert 0.1 < found["hit"].mean() < 0.9


# Whole tiles and a ragged end; rays in no order, enough to be sorted; less than a packet.
PATTERNS = {
    "image": {"directions": image(18, 20), "columns": 20},
    "unordered": {"directions": np.random.default_rng(1).normal(size=(1, 603, 3)) * (0.2, 1, 1) + (0.7, 0, 0)},
    "few": {"directions": image(1, 5)},
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("planar", [False, True])
def test_each_ray_of_each_frame_gets_its_own_errors(kernel, rng, pattern, planar):
    jitter = {"key": random_key(rng), "origin_jitter": 0.1, "direction_jitter": 0.05}
    check(kernel, PATTERNS[pattern] | random_frames(rng, 2) | jitter | {"planar": planar, "max_distance": 5.0})


def test_the_errors_are_gaussian_into_the_tails(kernel, rng):
    """A miss's point shows its origin. So many rays are also more than one of the CPU kernel's tasks."""
    key, count = random_key(rng), 9001
    rays = {"directions": np.tile([1.0, 0, 0], (1, count, 1)), "max_distance": 2.0**-10}
    found = trace(kernel, outputs=["point"], key=key, origin_jitter=0.125, **rays)
    errors = errors_of(key, 1, count)[:, 0, :, :3]
    assert abs(errors).max() > 4
    close(8 * (found["point"] - (2.0**-10, 0, 0)), errors, 1e-5)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("depth", "planar"), [(False, True), (True, False)])
def test_points_in_a_frame_lie_on_the_rays_as_given(kernel, rng, pattern, depth, planar):
    query = PATTERNS[pattern] | random_frames(rng) | {"origins": np.full((1, 1, 3), 0.1), "max_distance": 4.5}
    query |= {"lens": random_lens(rng), "depth": depth, "point_frame": random_poses(rng, ENVS, 1), "planar": planar}
    query |= {"key": random_key(rng), "origin_jitter": 0.02, "direction_jitter": 0.01}
    found = check(kernel, query)
    assert 0 < found["hit"].mean() < 1
    close(trace(kernel, outputs=["point"], **query)["point"], found["point"], 0)


def test_every_input_may_be_shared_and_idle_rows_are_not_written(kernel, rng):
    shared = {"lens": random_lens(rng), "key": random_key(rng), "point_frame": random_poses(rng, ENVS, 1)}
    query = random_frames(rng) | {name: part[:1] for name, part in shared.items()}
    query |= {"directions": image(5, 7), "origin_jitter": 0.0, "direction_jitter": 0.02, "depth": True, "planar": True}
    found = trace(kernel, outputs=["distance", "point", "normal"], active=np.array([True, False, True]), **query)
    for name, values in found.items():
        close(values[::2], expected(query)[name][::2], 5e-5)
        close(values[1], UNWRITTEN)


def test_depth_limits_reach_surfaces_past_the_largest_distance(kernel):
    """A floor of many triangles lies at a depth of 2, and up to 8.7 away."""
    across = np.linspace(-9, 9, 25)
    scene = Scene.from_arrays([grid_mesh(across, across, 0)], pos=[(0, 0, -2)])
    down = {"frame_pos": np.zeros((1, 1, 3)), "frame_quat": np.array([[[1.0, 0, 1, 0]]])}
    query = down | {"directions": image(32, 32, 3), "columns": 32, "lens": np.array(AHEAD, float), "depth": True}

    def depths(near, far):
        limits = {"min_distance": near, "max_distance": far, "depth_limits": True, "fill": -1.0}
        return trace(kernel, scene, ["distance"], 1, **query, **limits)["distance"]

    close(depths(1.9, 2.1), 2)
    close(depths(2.1, 2.9), -1)


def test_a_ray_that_does_not_go_forward_is_outside_any_depth_limits(kernel):
    directions = np.array([[[1.0, 0, 0], [0, 1, 0], [-1, 0, 0]]])
    found = trace(kernel, directions=directions, lens=np.array(AHEAD, float), depth_limits=True)
    close(found["hit"], [True, False, False])


def test_a_zero_direction_stays_a_miss(kernel, rng):
    query = random_frames(rng) | {"origins": np.ones((1, 1, 3)), "directions": np.array([[[0.0, 0, 0], [1, 0, 0]]])}
    query |= {"lens": random_lens(rng), "depth": True, "key": random_key(rng), "direction_jitter": 0.1}
    found = trace(kernel, **query)
    close(found["hit"], [False, True])
    close(found["distance"][:, 0], 20)
    close(found["point"][:, 0], 0)
    quarter_turn = floats([[[5, 0, 0, 0.5**0.5, 0, 0, 0.5**0.5]]]).to(kernel.device)
    close(trace(kernel, point_frame=quarter_turn, **query)["point"][:, 0], (4, 1, 1))


@pytest.mark.parametrize(
    ("name", "words", "value"),
    [
        ("frame_pos", 0, np.nan),
        ("frame_quat", slice(4), 0),
        ("mount", 1, np.inf),
        ("mount", slice(3, 7), 0),
        ("mount", 9, np.nan),
        ("lens", 0, np.nan),
    ],
)
def test_bad_numbers_make_one_environment_miss(kernel, rng, name, words, value):
    query = random_frames(rng) | {"directions": image(3, 3), "lens": random_lens(rng), "depth": True}
    query[name][1, 0, words] = value
    found = trace(kernel, **query)
    close(found["hit"], [[True], [False], [True]])
    close(found["distance"][1], 20)
    close(found["point"][1], 0)
    found = trace(kernel, point_frame=np.array([[[0.0, 0, 0, 1, 0, 0, 0]]]), **query)
    close(found["point"][1], 20 * unit(image(3, 3)[0]))
