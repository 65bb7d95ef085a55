import numpy as np
import pytest
import torch

import torchray
from tests.helpers import X, close, floats, free_body, posed, scene_of, wall
from torchray import TorchrayError, Tracer

SCENE = scene_of(free_body("mover", wall(0)))


def tracer_of(scene=SCENE, device="cpu", **options):
    tracer = Tracer(scene, num_envs=4, num_rays=2, max_distance=99, outputs=["distance", "geom_id"], **options)
    return tracer.to(device), torch.zeros(2, 3, device=device), floats([X, X]).to(device)


def walls_at(xs, device="cpu"):
    state = posed([(x, 0, 0) for x in xs], device=device)
    return state["body_pos"], state["body_quat"]


@pytest.mark.parametrize("form", ["mask", "ids", "slice"])
def test_only_selected_rows_are_updated_and_traced(kernel, form):
    tracer, *rays = tracer_of(device=kernel.device, kernel=kernel.name)
    assert isinstance(tracer, torchray.contract.Caster)
    tracer.update_poses(*walls_at([1, 2, 3, 4], kernel.device))
    first = tracer.trace(*rays)
    rows, xs = {
        "mask": (torch.arange(4) % 2 == 1, [0, 12, 0, 14]),
        "ids": ([3, 1], [14, 12]),
        "slice": (slice(1, 4, 2), [12, 14]),
    }[form]
    tracer.update_poses(*walls_at(xs, kernel.device), rows=rows)
    second = tracer.trace(rays[0] - 1, rays[1], rows=rows)
    assert second["distance"] is first["distance"]
    close(second["distance"][:, 0], [1, 13, 3, 15], 0)
    close(tracer.trace(rays[0] - 5, rays[1], rows=[])["distance"][:, 0], [1, 13, 3, 15], 0)
    close(tracer.trace(*rays)["distance"][:, 0], [1, 12, 3, 14], 0)


def test_rows_read_as_misses_until_they_are_posed_and_traced():
    tracer, *rays = tracer_of()
    tracer.update_poses(*walls_at([1, 2]), rows=[0, 1])
    hits = tracer.trace(*rays, rows=[1, 2])
    close(hits["distance"][:, 0], [99, 2, 99, 99])
    close(hits["geom_id"][:, 0], [-1, 0, -1, -1])


def test_ids_pick_their_own_variants():
    scene = SCENE.with_variables(num_envs=4, geoms="wall")
    scene.set_geom("wall", pos=np.outer([1, 2, 3, 4], X))
    tracer, *rays = tracer_of(scene)
    tracer.update_poses(*walls_at([0]))
    close(tracer.trace(*rays, rows=[3, 1])["distance"][:, 0], [99, 1.5, 99, 3.5])


@pytest.mark.parametrize(
    ("rows", "xs", "message"),
    [
        ([4], [1], "no row 4"),
        ([-1], [1], "no row -1"),
        ([2, 2], [1, 1], "more than once"),
        ([0, 1], [1] * 4, "each selected id"),
        (torch.ones(4, dtype=torch.uint8), [1] * 4, "uint8"),
    ],
)
def test_bad_rows_name_the_cause(rows, xs, message):
    with pytest.raises(TorchrayError, match=message):
        tracer_of()[0].update_poses(*walls_at(xs), rows=rows)
