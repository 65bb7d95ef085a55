import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation, Slerp

from tests.helpers import FLOOR, about, close, free_body, mj_rays, model_of, moving, on_carrier, posed, run, wall
from torchray import Lidar, Mount, Pipeline, TorchrayError, nn, patterns

ROOM = FLOOR + wall(2) + '<geom type="capsule" size="0.6 1" pos="-1 2 1"/><geom size="9"/>'
FAN = patterns.spinning(elevations_deg=[10, 0, -20], columns=24)


def lidar(beams=FAN, world=ROOM, mount=None, **options):
    return Lidar(on_carrier(world), mount or Mount("carrier"), beams, **{"max_distance": 20} | options)


def test_straight_down_level_and_straight_up(kernel):
    beams = patterns.Beams(0.0, np.radians([-90, 0, 90]))
    scan = run(
        lidar(beams, FLOOR, outputs=["range", "point"], kernel=kernel.name).to(kernel.device), posed([(0, 0, 1)])
    )
    close(scan["range"], [1, 20, 20])
    close(scan["valid"], [True, False, False])
    close(scan["point"], [(0, 0, -1), (20, 0, 0), (0, 0, 20)])


@pytest.mark.parametrize("columns", [2, 7, 360])
def test_a_full_turn_has_no_column_twice(columns):
    azimuth = patterns.spinning(elevations_deg=[0], columns=columns).azimuth.ravel()
    close((azimuth - np.roll(azimuth, -1)) % (2 * np.pi), 2 * np.pi / columns)


def test_a_narrow_fan_runs_from_left_to_right():
    close(np.degrees(patterns.spinning(elevations_deg=[0], columns=3, horizontal_deg=90).azimuth), [45, 0, -45])


@pytest.mark.parametrize(
    ("preset", "shape", "top", "bottom"),
    [
        (patterns.vlp16, (1, 16, 1800), 15, -15),
        (patterns.hdl64e, (1, 64, 2083), 2, -24.33),
        (patterns.os0, (1, 64, 1024), 45, -45),
        (patterns.os1, (1, 64, 1024), 22.5, -22.5),
        (patterns.airy, (1, 96, 900), 90, 0),
        (patterns.mid360, (40, 1, 20000), 52, -7),
    ],
)
def test_presets(preset, shape, top, bottom):
    beams = preset()
    assert beams.shape == shape
    close(np.degrees([beams.elevation[0].max(), beams.elevation[0].min()]), [top, bottom], 0.01)


def test_ranges_and_points_in_every_frame_agree_with_mujoco(kernel):
    model, state = model_of(free_body("carrier") + ROOM), moving(2)
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    offset, tilt = np.array([0.1, 0.2, 0.3]), Rotation.from_quat(about("x", 170), scalar_first=True)
    mount = Mount("carrier", pos=offset, quat=about("x", 170))
    scans = {
        frame: run(
            lidar(mount=mount, outputs=["range", "point"], frame=frame, kernel=kernel.name).to(kernel.device), state
        )
        for frame in ("sensor", "body", "world")
    }
    for env in range(2):
        body, beams = Rotation.from_quat(state["body_quat"][env, 1], scalar_first=True), FAN.directions.reshape(-1, 3)
        origin = state["body_pos"][env, 1].numpy() + body.apply(offset)
        distance = mj_rays(model, data, origin, (body * tilt).apply(beams))[0]
        close(scans["sensor"]["range"][env], distance.reshape(3, 24), 1e-3)
        local = beams * distance[:, None]
        for frame, points in (
            ("sensor", local),
            ("body", offset + tilt.apply(local)),
            ("world", origin + (body * tilt).apply(local)),
        ):
            close(scans[frame]["point"][env].flatten(0, 1), points, 1e-3)


def test_beams_may_start_off_centre():
    beams = patterns.Beams([0.0], [0.0], origins=[[[0.25, 0, 0.5]]])
    scan = run(lidar(beams, wall(2), outputs=["range", "point"]), posed([(0, 0, 0)]))
    close(scan["range"], 1.75)
    close(scan["point"], (2, 0, 0.5))


def test_sectors_hold_the_nearest_return(device):
    state, options = moving(3), {"world": ROOM, "max_distance": 2.5}
    ranges = run(lidar(**options), state)["range"]
    for sectors, expected in (
        (4, ranges.reshape(3, 3, 4, 6).amin((1, 3))),
        ((3, 2), ranges.reshape(3, 3, 2, 12).amin(3)),
    ):
        scan = run(lidar(outputs=["sectors"], sectors=sectors, **options).to(device), state)
        close(scan["sectors"], expected, 1e-4)
        close(scan["valid"], expected < 2.5)


def test_a_moving_scan_advances_each_frame_from_a_phase_per_environment():
    beams, envs = patterns.mid360(points_per_frame=50, frames=5), 200
    sensor = lidar(beams, '<geom size="1"/>', outputs=["point", "sectors"], sectors=1, num_envs=envs, period=2)
    table, state = torch.from_numpy(beams.directions).float()[:, 0], posed(np.zeros((envs, 3)))

    def scan_numbers():
        errors = (run(sensor, state)["point"] - table).abs().amax((2, 3))
        assert errors.amin(1).max() < 1e-5
        return errors.argmin(1)

    first, *later = (scan_numbers() for _ in range(12))
    assert first.bincount().min() > 20
    assert all(torch.equal(numbers, (first + step // 2) % 5) for step, numbers in enumerate(later, 1))
    sensor.reset(slice(0, 100))
    changed = scan_numbers() != (first + 6) % 5
    assert changed[:100].sum() > 60
    assert not changed[100:].any()


def test_the_mid360_fills_its_field_of_view_without_repeating():
    beams = patterns.mid360()
    assert len(np.unique(beams.directions.reshape(-1, 3).round(6), axis=0)) == 800_000
    for frames, bins in ((1, (72, 12)), (40, (360, 59))):
        counts = np.histogram2d(beams.azimuth[:frames].ravel(), beams.elevation[:frames].ravel(), bins)[0]
        assert counts.min() > 0.6 * counts.mean()


@pytest.mark.parametrize("sweep", [1.0, 0.4])
def test_each_column_is_cast_from_its_own_moment(device, sweep):
    sensor, still = (
        lidar(outputs=["range", "point"], frame="world", sweep=sweep, num_envs=2).to(device),
        lidar(outputs=["range", "point"], frame="world"),
    )
    before, after = moving(2), moving(2)
    after["body_quat"][0] *= -1
    close(run(sensor, before)["range"], run(still, before)["range"], 1e-3)
    scan = run(sensor, after.set("reset", torch.tensor([False, True])))
    close(scan["range"][1], run(still, after)["range"][1], 1e-3)
    moments = 1 - sweep * (1 - np.arange(1, 25) / 24)
    turns = Slerp(
        [0, 1],
        Rotation.from_quat([before["body_quat"][0, 1].numpy(), after["body_quat"][0, 1].numpy()], scalar_first=True),
    )
    places = torch.lerp(before["body_pos"][0, 1], after["body_pos"][0, 1], torch.tensor(moments[:, None]).float())
    stops = run(still, posed(places, turns(moments).as_quat(scalar_first=True)))
    for key in ("range", "point"):
        close(scan[key][0], stops[key][range(24), :, range(24)].transpose(0, 1), 1e-3)
    assert (scan["range"][0] - stops["range"][-1]).abs().max() > 0.1


def test_noise_after_the_sensor_shows_in_its_points_and_sectors():
    sensor = lidar(outputs=["range", "point", "sectors"], sectors=1)
    scan = run(Pipeline(sensor, nn.RangeNoise(0.1), nn.Dropout(0.3), num_envs=4), state := moving(4))
    assert 0.05 < (scan["range"] - run(sensor, state)["range"])[scan["valid"]].std() < 0.15
    close(scan["point"].norm(dim=-1), scan["range"])
    close(scan["sectors"][:, 0], scan["range"].amin((1, 2)))


def test_an_empty_scene_with_noise_has_no_valid_point():
    sensor = lidar(world="", outputs=["range", "point"])
    scan = run(Pipeline(sensor, nn.RangeNoise(5), nn.Dropout(0.5), nn.d435(), num_envs=2), moving(2))
    assert scan["point"][scan["valid"]].shape == (0, 3)
    close(scan["range"], 20)
    assert scan["point"].isfinite().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: patterns.Beams([0, 1], [15, -15]), "15 is past the vertical; angles are radians"),
        (lambda: patterns.Beams([0, 1, 2], [0, 1]), r"\[3\] and elevation \[2\]"),
        (lambda: patterns.os1(beams=16), "got 16"),
        (lambda: lidar(patterns.mid360(points_per_frame=5)), "num_envs"),
        (lambda: lidar(sweep=1), "num_envs"),
        (lambda: lidar(outputs=["sectors"]), "sectors="),
        (lambda: lidar(patterns.vlp16), "torchray.patterns"),
    ],
)
def test_bad_lidars_name_the_cause(make, message):
    with pytest.raises(TorchrayError, match=message):
        make()
