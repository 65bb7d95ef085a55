"""The benchmark workloads against mj_ray."""

import numpy as np
import pytest

from benchmarks import casters, workloads

RAYS_CHECKED = 40_000
TOLERANCE = 1e-3


@pytest.mark.parametrize("name", workloads.NAMES)
@pytest.mark.parametrize("robot", ["built-in", pytest.param("g1", marks=pytest.mark.slow)])
def test_workloads_agree_with_mujoco(device, name, robot, request):
    envs, stride = {
        "height_scan": (215, 1),
        "crowd_depth": (18, 1),
        "crowd_lidar": (5, 1),
        "closeup_depth": (5, 7),
    }.get(name, (53, 3) if "depth" in name else (35, 7))
    w = workloads.load(
        name, envs, seed=1 + workloads.NAMES.index(name), g1=request.getfixturevalue("g1") if robot == "g1" else None
    )
    hits = casters.raycast_of(w, outputs=("distance", "geom_id")).to(device)(casters.state_of(w, device)).cpu()
    distance, geom_id = (hits[key].numpy()[:, ::stride] for key in ("distance", "geom_id"))
    expected, expected_id = map(np.stack, zip(*(w.reference(env, stride) for env in range(envs)), strict=True))
    agree = np.abs(distance - np.minimum(expected, w.sensor.max_distance)) <= TOLERANCE
    # Another id is right only at a tie, where mj_ray meets that geom too at the same distance.
    for env, ray in np.argwhere(agree & (geom_id != expected_id)):
        agree[env, ray] = (
            geom_id[env, ray] >= 0
            and abs(w.distance_to(geom_id[env, ray], env, ray * stride) - distance[env, ray]) < 1e-5
        )
    assert agree.size >= RAYS_CHECKED
    assert (expected_id >= 0).mean() > 0.3
    assert agree.mean() >= 0.9999
