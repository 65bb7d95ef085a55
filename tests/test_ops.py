"""torch.ops.torchray, called directly."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.helpers import CUBE_FACES, CUBE_VERTICES, close, floats
from torchray import Mesh, Scene, TorchrayError, UnsupportedError
from torchray.ops import OUTPUTS

cast, cast_into = torch.ops.torchray.cast.default, torch.ops.torchray.cast_into.default
ALL = " ".join(OUTPUTS)
SCENE = Scene.from_arrays(
    ["plane", Mesh(CUBE_VERTICES, CUBE_FACES), "capsule"],
    size=[None, None, (0.5, 1)],
    pos=[(0, 0, -2), (2, 0, 0), (-2, 0, 0)],
    body=[0, 1, 2],
)


def inputs(envs=3, rays=37, device="cpu"):
    shapes = {"body_pos": (3, 3), "body_quat": (3, 4), "origins": (rays, 3), "directions": (rays, 3)}
    tensors = {name: torch.randn(envs, *shape).to(device) for name, shape in shapes.items()}
    return tensors | {"min_distance": 0.1, "max_distance": 9.0, "outputs": ALL}


def run(kernel, **arguments):
    moved = {
        name: value.to(kernel.device) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()
    }
    return [result.cpu() for result in cast(*SCENE.geometry(kernel.device), **moved, kernel_name=kernel.name)]


def same(actual, expected, tolerance=0.0):
    for a, b in zip(actual, expected, strict=True):
        close(a, b, tolerance)


@pytest.mark.parametrize("posed", [False, True])
def test_opcheck(kernel, posed):
    geometry, query = SCENE.geometry(kernel.device), inputs(2, 5, kernel.device) | {"kernel_name": kernel.name}
    if posed:
        query |= {"frame_pos": query["body_pos"][:, :2], "frame_quat": query["body_quat"][:, :2]}
    assert set(torch.library.opcheck(cast, geometry, query).values()) == {"SUCCESS"}
    into = cast(*geometry, **query), torch.tensor([True, False], device=kernel.device), *geometry
    assert set(torch.library.opcheck(cast_into, into, query).values()) == {"SUCCESS"}


def test_only_the_outputs_asked_for_are_returned_in_that_order(kernel):
    query = inputs()
    everything = dict(zip(OUTPUTS, run(kernel, **query), strict=True))
    for names in (["normal", "hit"], ["face_id"], ["body_id", "point"]):
        same(run(kernel, **query | {"outputs": " ".join(names)}), [everything[name] for name in names])


def test_shared_and_strided_inputs_equal_their_copies(kernel):
    query = inputs()
    packed = torch.cat([query["body_pos"], query["body_quat"], torch.zeros(3, 3, 6)], -1)
    query |= {"body_pos": packed[..., :3], "body_quat": packed[..., 3:7], "origins": query["origins"][:1, :1]}
    query["directions"] = torch.randn(3, 74, 1).permute(2, 1, 0)[:, ::2]
    copies = {name: query[name].expand(3, 37, 3).contiguous() for name in ("origins", "directions")}
    copies |= {name: query[name].contiguous() for name in ("body_pos", "body_quat")}
    same(run(kernel, **query), run(kernel, **query | copies))


def test_a_pattern_with_poses_equals_its_rays_in_the_world(kernel):
    query, pos, quat = inputs(), torch.randn(3, 2, 3), torch.randn(3, 2, 4)
    pattern = {name: query[name][:1] for name in ("origins", "directions")}
    turns = floats(Rotation.from_quat(quat.flatten(0, 1), scalar_first=True).as_matrix()).unflatten(0, (3, 2)).mT
    world = {
        "origins": (pattern["origins"] @ turns + pos[:, :, None]).flatten(1, 2),
        "directions": (pattern["directions"] @ turns).flatten(1, 2),
    }
    same(run(kernel, **query | pattern, frame_pos=pos, frame_quat=quat), run(kernel, **query | world), 1e-4)


def test_a_bad_frame_misses(kernel):
    quat = torch.tensor([[[1.0, 0, 0, 0], [0, 0, 0, 0], [torch.nan, 0, 0, 0]]])
    query = inputs(1, 1) | {"directions": floats([[[0, 0, -1]]]), "outputs": "hit distance"}
    hit, distance = run(kernel, **query, frame_pos=floats([[[50, 0, 3]]]), frame_quat=quat)
    assert hit.tolist() == [[True, False, False]]
    close(distance[0, 1:], 9)


def test_limits_per_ray_narrow_the_range(kernel):
    query = inputs(1, 1) | {
        "origins": floats([[[2, 0, 3]] * 6]),
        "directions": floats([[[0, 0, -1]]]),
        "outputs": "distance",
    }
    query |= {"body_pos": torch.zeros(1, 3, 3), "body_quat": torch.eye(4)[:1].expand(1, 3, 4)}
    near, far = floats([[0, 3, 4.5, 0, np.nan, 0]]), floats([[99, 99, 99, 1.5, 99, np.nan]])
    close(run(kernel, **query, near=near, far=far)[0], [2, 4, 5, 9, 9, 9])


@pytest.mark.parametrize(("gains", "offsets"), [((3, 80), (1, 1)), ((1, 1), (1, 80)), ((3, 1), (3, 80))])
@pytest.mark.parametrize("fill", [None, -2.0, np.nan])
def test_gain_offset_and_fill_change_the_distance_alone(kernel, gains, offsets, fill):
    query = inputs(3, 80) | {"frame_pos": torch.randn(3, 2, 3), "frame_quat": torch.randn(1, 1, 4), "columns": 16}
    gain, offset = torch.randn(gains), torch.randn(offsets)
    distance, hit, *rest = run(kernel, **query)
    measured = (distance.view(3, 2, 80) * gain[:, None] + offset[:, None]).flatten(1)
    assert 0 < hit.sum() < hit.numel()
    expected = measured.where(hit, 9.0 if fill is None else fill)
    same(run(kernel, **query, gain=gain, offset=offset, fill=fill), [expected, hit, *rest], 1e-5)


def test_cast_into_leaves_inactive_rows_alone(kernel):
    geometry, first, second = SCENE.geometry(kernel.device), inputs(device=kernel.device), inputs(device=kernel.device)
    old, new = (cast(*geometry, **query, kernel_name=kernel.name) for query in (first, second))
    results = [result.clone() for result in old]
    cast_into(
        results, torch.tensor([False, True, False], device=kernel.device), *geometry, **second, kernel_name=kernel.name
    )
    same(results, [torch.stack([a[0], b[1], a[2]]) for a, b in zip(old, new, strict=True)])


@pytest.mark.parametrize("rays", [1, 7, 64, 187])
def test_a_ray_gives_the_same_result_in_any_company(kernel, rays):
    query = inputs(2, 200)
    fewer = {name: query[name][:, -rays:] for name in ("origins", "directions")}
    same(run(kernel, **query | fewer), [result[:, -rays:] for result in run(kernel, **query)])


@pytest.mark.parametrize(("envs", "rays"), [(0, 5), (2, 0)])
def test_nothing_to_cast(kernel, envs, rays):
    assert [result.shape[:2] for result in run(kernel, **inputs(envs, rays))] == [(envs, rays)] * len(OUTPUTS)


def test_vmap_equals_a_loop(kernel):
    query, batch = inputs(), torch.randn(3, 4, 37, 3)
    mapped = torch.vmap(lambda directions: run(kernel, **query | {"directions": directions}), in_dims=1)(batch)
    for i in range(4):
        same([result[i] for result in mapped], run(kernel, **query | {"directions": batch[:, i]}))


@pytest.mark.parametrize(("envs", "rays"), [(1, 20011), (67, 301)])
def test_the_number_of_threads_does_not_matter(envs, rays):
    query, before, results = inputs(envs, rays), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(cast(*SCENE.geometry(), **query))
    finally:
        torch.set_num_threads(before)
    same(*results)


def test_python_threads_may_share_a_scene():
    queries = [inputs(4, 3000) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for query, results in zip(
            queries, pool.map(lambda query: cast(*SCENE.geometry(), **query), queries), strict=True
        ):
            same(results, cast(*SCENE.geometry(), **query))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"origins": torch.zeros(3, 37, 3, dtype=torch.float64)}, "origins must be torch.float32; got torch.float64"),
        ({"directions": torch.zeros(3, 36, 3)}, r"directions must have the shape \[envs, rays, 3\], here \[3, 37, 3\]"),
        ({"body_quat": torch.zeros(3, 3, 3)}, r"body_quat must have the shape \[envs, bodies, 4\]"),
        ({"origins": torch.zeros(3, 37, 3, device="meta")}, "origins is on meta and the scene on cpu"),
        ({"body_pos": None, "body_quat": None}, "moving geoms"),
        ({"frame_pos": torch.zeros(3, 1, 3)}, "together"),
        ({"max_distance": float("inf")}, "got 0.1 and inf"),
        ({"min_distance": 10.0}, "got 10.0 and 9.0"),
        ({"outputs": "colour"}, "'distance', 'hit'.*got 'colour'"),
        ({"kernel_name": "optix"}, "got 'optix'"),
    ],
)
def test_bad_arguments_name_the_cause(change, message):
    with pytest.raises(TorchrayError, match=message):
        cast(*SCENE.geometry(), **inputs() | change)


def test_too_many_rays_are_refused_before_anything_is_allocated():
    rays = torch.zeros(1, 1, 3).expand(2**16, 2**16, 3)
    with pytest.raises(UnsupportedError, match="batches"):
        cast(*SCENE.geometry(), **inputs(1) | {"origins": rays, "directions": rays})


@pytest.mark.cuda
def test_cuda_uses_the_current_stream_and_never_waits():
    geometry, query = SCENE.geometry("cuda"), inputs(device="cuda")
    expected, graph = cast(*geometry, **query), torch.cuda.CUDAGraph()
    # Capture runs on a side stream, and fails at any synchronisation.
    with torch.cuda.graph(graph):
        results = cast(*geometry, **query)
    for result in results:
        result.zero_()
    graph.replay()
    same(results, expected)
