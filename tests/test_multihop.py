import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.helpers import CUBE_FACES, CUBE_VERTICES, X, close, floats, mj_rays, run, scene_of, state_from
from tests.test_random_scenes import KINDS, random_world
from torchray import MultiHop, MultiReturn, TorchrayError
from torchray.ops import OUTPUTS

BALLS = "".join(f'<geom size="0.25" pos="{x} 0 0"/>' for x in (1, 2, 3))


def rays(origins):
    return TensorDict(origins=floats([origins]), directions=floats([[X] * len(origins)]), batch_size=[1])


def random_query(kinds):
    model, datas, origins, directions = random_world(kinds, np.random.default_rng(5))
    state = state_from(datas).update({"origins": floats(origins[:, :300]), "directions": floats(directions[:, :300])})
    return model, datas, state


def is_far_ball(hits):
    return hits["geom_id"] == 2


@pytest.mark.parametrize(
    ("hops", "cull", "distances"), [(4, False, [9, 0.75]), (5, False, [2.75, 0.75]), (3, True, [2.75, 0.75])]
)
def test_a_ray_still_rejected_after_its_hops_is_a_miss(kernel, hops, cull, distances):
    module = MultiHop(
        scene_of(BALLS),
        is_far_ball,
        hops=hops,
        max_distance=9,
        outputs=OUTPUTS,
        cull_backfaces=cull,
        kernel=kernel.name,
    )
    hits = run(module.to(kernel.device), rays([(0, 0, 0), (2, 0, 0)]))
    close(hits["distance"], distances)
    close(hits["geom_id"], np.where(np.array(distances) < 9, 2, -1))
    close(hits["point"][..., 0], np.add(distances, [0, 2]))


def test_rejecting_by_id_equals_leaving_those_geoms_out(device):
    model, _, state = random_query(KINDS)
    scene, options = torchray.Scene.from_mujoco(model), {"max_distance": 9, "outputs": OUTPUTS}
    hopped = run(MultiHop(scene, lambda hits: hits["geom_id"] % 2 == 0, hops=16, **options).to(device), state)
    assert (hopped == run(torchray.RayCast(scene.select(geoms=range(0, 8, 2)), **options).to(device), state)).all()
    assert (hopped["distance"] > run(torchray.RayCast(scene, **options), state)["distance"] + 0.01).sum() > 50


def test_the_first_returns_agree_with_casting_mj_ray_again(device):
    model, datas, state = random_query(KINDS[:-1] * 2)
    module = MultiReturn(
        torchray.Scene.from_mujoco(model), returns=3, max_distance=9, outputs=["distance", "geom_id", "normal"]
    )
    hits = run(module.to(device), state)
    assert hits["normal"].shape == (2, 300, 3, 3)
    assert (hits["geom_id"][..., 2] >= 0).float().mean() > 0.2
    for env, ray in np.ndindex(2, 300):
        start, query = (
            0.0,
            (model, datas[env], state["origins"][env, ray : ray + 1], state["directions"][env, ray : ray + 1]),
        )
        for k in range(3):
            distance, geom, _ = mj_rays(*query, min_distance=start, max_distance=9)
            close(hits["distance"][env, ray, k], distance[0], 1e-3)
            assert hits["geom_id"][env, ray, k] == geom[0]
            start = distance[0] + 1e-4


def test_a_far_surface_is_not_returned_twice(kernel):
    module = MultiReturn(scene_of('<geom size="1" pos="5000 0 0"/>'), returns=3, max_distance=6000, kernel=kernel.name)
    close(run(module.to(kernel.device), rays([(0, 0, 0)]))["distance"], [4999, 5001, 6000], 1e-2)


def test_both_compile(device):
    scene, state = scene_of(BALLS), rays([(0, 0, 0)]).to(device)
    for module, expected in (
        (MultiHop(scene, is_far_ball, hops=5, max_distance=9), 2.75),
        (MultiReturn(scene, returns=2, max_distance=9), [0.75, 1.25]),
    ):
        close(torch.compile(module.to(device), fullgraph=True)(state.clone())["distance"], expected)


def test_a_bad_predicate_is_explained():
    with pytest.raises(TorchrayError, match=r"torch.bool \[1, 1\].* got torch.float32"):
        MultiHop(scene_of(BALLS), lambda hits: hits["distance"], hops=2, max_distance=9)(rays([(0, 0, 0)]))


@pytest.mark.parametrize("floor_first", [False, True])
@pytest.mark.parametrize("crate", ["box", "mesh"])
def test_the_floor_under_a_rejected_object_is_found(kernel, floor_first, crate):
    shape = "box" if crate == "box" else torchray.Mesh(CUBE_VERTICES, CUBE_FACES)
    geoms = [(shape, (1, 1, 1), (0, 0, 1)), ("plane", None, (0, 0, 0))][:: -1 if floor_first else 1]
    shapes, size, pos = zip(*geoms, strict=True)
    scene, floor = torchray.Scene.from_arrays(shapes, size=size, pos=pos), int(not floor_first)
    directions = torch.cat([0.2 * torch.rand(1, 40, 2), -torch.ones(1, 40, 1)], -1)
    state = TensorDict(origins=floats([[(0, 0, 3)]]), directions=directions, batch_size=[1])
    module = MultiHop(scene, lambda hits: hits["geom_id"] == floor, hops=3, max_distance=9, kernel=kernel.name)
    close(run(module.to(kernel.device), state)["distance"], 3 * directions.norm(dim=-1))
    returns = MultiReturn(scene, returns=4, max_distance=9, outputs=["hit"], kernel=kernel.name)
    close(run(returns.to(kernel.device), state)["hit"], [True, True, True, False])
