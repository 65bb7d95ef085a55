"""`ElevationMap`, against a map in NumPy that never scrolls, and against `HeightScan`."""

import copy
import json
import math
import pickle
from collections import defaultdict

import mujoco
import numpy as np
import pytest
import torch

import torchray
from tests.helpers import about, posed, state_from
from torchray import cloud_ops, nn, patterns
from torchray.commands.demo import robot
from torchray.errors import TorchrayError
from torchray_kernels.elevation import Frame, Rules
from torchray_kernels.reference.elevation import fused

SIDE = 16
RULES = Rules(noise=1e-4, step=0.03, gate=9.0, doubt=0.01, ageing=1e-3, max_variance=0.025)


def random_frames(seed, count=8, n=300):
    """Of two rows, whose ground has a step that comes and goes. Points are in cells already, and from two sources."""
    rng, corner = np.random.default_rng(seed), np.zeros((2, 2), int)
    for frame in range(count):
        shift = rng.integers(-2, 3, (2, 2)) if frame != 5 else np.array([[SIDE, SIDE], [0, -SIDE + 1]])
        corner = corner + shift
        xy = rng.uniform(-4, SIDE + 4, (2, n, 2))
        z = 0.6 * (xy[..., 0] + corner[:, :1] < 8) * (frame % 4 < 2) + rng.normal(0, 0.015, (2, n))
        z[:, -60:] = rng.uniform(0, 0.3, (2, 60))
        z[:, :3] = 5, np.nan, np.inf
        sources = np.concatenate(
            [rng.uniform(4, 12, (2, 2, 2)), np.full((2, 2, 1), 0.7), rng.random((2, 2, 1)) < 0.8], 2
        )
        source = np.arange(n) >= n // 2 if seed % 2 else rng.random(n) < 0.5
        yield (
            corner,
            Frame(
                torch.tensor(np.concatenate([xy, z[..., None]], 2)).float(),
                torch.tensor(rng.random((2, n)) < 0.9),
                torch.tensor(source).int().expand(2, n),
                torch.tensor(sources).float(),
                torch.cat([torch.eye(4)[:3].flatten(), torch.tensor([2.0])]).expand(2, -1),
                torch.tensor(shift),
                torch.tensor(np.c_[rng.integers(3, n, (2, 30)), [-1, -1]]),
            ),
        )


def fuse_in_numpy(known, corner, frame, rules, events):
    """`known` has [height, variance, the sixteenths in which it was seen] for each cell of the world."""
    points, valid, source, sources, _, _, rays = (part.numpy() for part in frame)
    for cell in [cell for cell in known if not all(0 <= along < SIDE for along in cell - corner)]:
        del known[cell]
    hits, worn = defaultdict(list), set()
    for point, (*origin, new) in zip(points[valid].astype(float), sources[source[valid]], strict=True):
        if new and point[2] <= 2 and (point[:2] >= 0).all() and (point[:2] < SIDE).all():
            hits[tuple(point[:2].astype(int) + corner)].append((*point, ((point - origin) ** 2).sum()))
    for ray in rays[rays >= 0]:
        *origin, new = sources[source[ray]].astype(float)
        length = np.abs(points[ray] - origin)[:2].max()
        for step in range(1, min(math.ceil(length - 2), SIDE // 2 + 1) * int(new)):
            *place, z = origin + (points[ray] - origin) * step / length
            cell = tuple(np.floor(place).astype(int) + corner)
            if cell in known and z < known[cell][0] - rules.step:
                worn.add(cell)
    for cell in {*known, *hits}:
        if cell in hits:
            top = np.array(hits[cell])
            wall = np.ptp(top[:, 2]) > 3 * rules.step
            top = top[top[:, 2] >= top[:, 2].max() - rules.step]
            z, v, parts = top[:, 2].mean(), rules.noise * top[:, 3].mean(), (top[:, :2] % 1 * 16).astype(int).tolist()
        if cell in known:
            h, s, old = known.pop(cell)
            s += rules.ageing
            tells = cell in hits and not (wall and z < h - rules.step)
            events["wall"] += cell in hits and not tells
            if tells and abs(z - h) <= math.sqrt(rules.gate * (s + v)):
                events["fused"] += 1
                h, s, old = (h * v + z * s) / (s + v), s * v / (s + v), parts + old * bool(abs(z - h) <= rules.step)
            elif tells or cell in worn:
                events["rejected" if tells else "worn"] += 1
                s += rules.doubt
            if s <= rules.max_variance:
                known[cell] = h, s, old
                continue
            events["forgotten"] += 1
        if cell in hits and v <= rules.max_variance:
            known[cell] = z, v, parts


@pytest.mark.parametrize("seed", range(2))
def test_the_kernels_keep_the_map_that_numpy_does(kernel, seed):
    maps, known, events = torch.zeros(2, 2, 3, SIDE, SIDE, device=kernel.device), [{}, {}], defaultdict(int)
    for number, (corners, frame) in enumerate(random_frames(seed)):
        slots = torch.tensor([number % 2, (number + 1) % 2], device=kernel.device)
        cloud_ops.fuse(maps, slots, Frame(*(part.to(kernel.device) for part in frame)), RULES, kernel.name)
        for env, corner in enumerate(corners):
            fuse_in_numpy(known[env], corner, [part[env] for part in frame], RULES, events)
            expected, found = np.zeros((3, SIDE, SIDE)), maps[env, slots[env]].cpu().numpy()
            for (x, y), (h, s, parts) in known[env].items():
                (x0, y0), (x1, y1) = np.min(parts, 0), np.max(parts, 0)
                expected[:, y - corner[1], x - corner[0]] = h, s, x0 + 16 * x1 + 256 * y0 + 4096 * y1
            np.testing.assert_allclose(found * (found[1] > 0), expected, atol=2e-6)
    assert min(events[name] for name in ("fused", "rejected", "worn", "wall", "forgotten")) > 2


@pytest.mark.slow
def test_onnx_runtime_keeps_the_map_that_the_kernel_does(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Fuse(torch.nn.Module):
        def forward(self, before, *frame):
            return fused(before, Frame(*frame), RULES)

    maps, frames = torch.zeros(2, 2, 3, SIDE, SIDE), [frame for _, frame in random_frames(0)]
    kept, names = np.zeros((2, 3, SIDE, SIDE), np.float32), ["before", *Frame._fields]
    example = torch.from_numpy(kept), *(part.contiguous() for part in frames[0])
    torch.onnx.export(Fuse().eval(), example, tmp_path / "map.onnx", input_names=names, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "map.onnx")
    for number, frame in enumerate(frames):
        (kept,) = session.run(None, dict(zip(names, [kept, *(part.numpy() for part in frame)], strict=True)))
        cloud_ops.fuse(maps, torch.full((2,), number % 2), frame, RULES, "warp")
        np.testing.assert_allclose(kept, maps[:, number % 2], atol=2e-6)


SCAN = patterns.grid(size=(1.6, 1.0), resolution=0.1)
LENS = torchray.Pinhole.from_fov(width=64, height=36, horizontal_deg=87)
DOWNWARD = patterns.Beams(*np.meshgrid(np.linspace(3.14, -3.14, 128), np.radians(np.linspace(5, -52, 24))))
TREAD, RISE, STEPS = 0.28, 0.15, 10


def walk_over_stairs(spec, body, standing, head):
    """The share of the scan that the map has seen, and of that, the share within 2 cm. All of it lies on stairs."""
    turn = 0.5  # of the stairs against the map's cells
    for step in range(STEPS):
        size, box = [TREAD * (STEPS - step), 9, RISE * (step + 1)], mujoco.mjtGeom.mjGEOM_BOX
        spec.worldbody.add_geom(type=box, size=size, quat=about("z", np.degrees(turn)), group=5)
    model = spec.compile()
    terrain, data = torchray.Scene.from_mujoco(model).select(groups=[5]), mujoco.MjData(model)
    sensors = [
        torchray.Lidar(terrain, torchray.Mount(body, pos=head), DOWNWARD, max_distance=20, num_envs=2, period=5),
        torchray.DepthCamera(terrain, torchray.Mount(body, pos=head, rpy_deg=(0, 48, 0)), LENS, max_distance=3),
    ]
    student = torchray.Pipeline(sensors, nn.ElevationMap(SCAN, frame=body), num_envs=2)
    teacher, rng, errors = (
        torchray.HeightScan(terrain, torchray.Mount(body), SCAN, max_distance=2),
        np.random.default_rng(0),
        [],
    )
    for step in range(45):
        states = []
        for along in (-1.9 + 0.03 * step, 0.6 + 0.03 * step):  # one climbs, and one descends
            data.qpos[:3] = (
                along * np.cos(turn),
                along * np.sin(turn),
                standing + RISE * (STEPS + 0.5 - abs(along) / TREAD),
            )
            data.qpos[3:7] = about("z", np.degrees(turn) + 15 * np.sin(step / 7)) + rng.normal(0, 0.015, 4)
            mujoco.mj_kinematics(model, data)
            states.append(state_from([data]))
        own, truth = student(torch.cat(states)), teacher(torch.cat(states))
        errors.append((own["height"] - truth["height"]).abs().where(own["valid"], torch.nan))
    seen = ~torch.stack(errors).isnan()
    return seen[-1].float().mean(1), (torch.stack(errors) < 0.02).sum((0, 2)) / seen.sum((0, 2))


def test_on_stairs_a_g1s_map_is_within_2_cm_of_its_height_scan(g1):
    seen, near = walk_over_stairs(mujoco.MjSpec.from_file(g1), "torso_link", 0.78, (0.05, 0, 0.43))
    assert (seen > 0.85).all()
    assert (near >= 0.95).all()


def test_on_stairs_the_built_in_robots_map_is_too():
    seen, near = walk_over_stairs(robot.quadruped(), robot.TRUNK, robot.STANDING_HEIGHT, (0.2, 0, 0.3))
    assert (seen > 0.85).all()
    assert (near >= 0.95).all()


# A floor with a kerb, and a crate that moves.
SCENE = torchray.Scene.from_arrays(
    ["plane", "box", "box"],
    size=[None, (0.3, 0.2, 0.1), (0.15, 0.15, 0.4)],
    pos=[(0, 0, 0), (0.5, 0.3, 0), (0, 0, 0)],
    body=[0, 0, 2],
    body_names=["world", "torso", "crate"],
)
AWAY, MIDDLE = (50, 0, 0), len(SCAN) // 2


def camera(pitch=90, fov=100, **options):
    lens = torchray.Pinhole.from_fov(width=96, height=96, horizontal_deg=fov)
    return torchray.DepthCamera(SCENE, torchray.Mount("torso", rpy_deg=(0, pitch, 0)), lens, max_distance=9, **options)


def mapper(*before, sensor=None, envs=1, points=SCAN, **options):
    return torchray.Pipeline(
        sensor or camera(), *before, nn.ElevationMap(points, frame="torso", **options), num_envs=envs
    )


def at(*places, crate=AWAY, turn=(1, 0, 0, 0), **time):
    state = posed([(place, crate) for place in places], [(turn, (1, 0, 0, 0))] * len(places))
    return state.update({name: torch.tensor(value).expand(len(places)) for name, value in time.items()})


@pytest.mark.parametrize("alignment", ["heading", "full", "world"])
def test_it_reads_what_a_height_scan_does(kernel, alignment):
    state, points = at((0.013, 0.007, 1), turn=(0.94, 0.1, 0.1, 0.34)).to(kernel.device), SCAN * 0.6
    points = torch.nn.functional.pad(points, (0, 1), value=-0.3)
    scan = torchray.HeightScan(SCENE, torchray.Mount("torso"), points, max_distance=2, alignment=alignment)
    own = mapper(points=points, alignment=alignment, kernel=kernel.name).to(kernel.device)(state.copy())
    expected = scan.to(kernel.device)(state)["height"]
    assert (expected < 0.95).sum() > 10
    assert ((own["height"] - expected).abs() < 0.01).float().mean() > 0.95


def test_variance_grows_as_the_distance_squared_falls_with_each_frame_and_ages_between_them():
    pipeline = mapper(sensor=camera(fov=40, num_envs=2, period=2), envs=2, ageing=1e-5, max_distance=3)
    found = torch.stack([pipeline(at((-3.02, 0.02, 1), (-3.02, 0.02, 2)))["variance"][:, MIDDLE] for _ in range(3)])
    first = torch.tensor([1e-4, 4e-4])
    third = 1 / (1 / (first + 2e-5) + 1 / first)
    torch.testing.assert_close(found, torch.stack([first, first + 1e-5, third]), rtol=2e-3, atol=0)


def test_it_remembers_what_it_has_passed_until_that_scrolls_away_or_the_row_resets():
    pipeline = mapper(sensor=camera(fov=30), envs=2, fill=-1)
    first = pipeline(at((0.5, 0.3, 1), (0.5, 0.3, 1)))
    assert (first["height"][~first["valid"]] == -1).all()
    assert (first["variance"][~first["valid"]] == 0.05).all()
    later = pipeline(at((1.2, 0.3, 1.5), (1.2, 0.3, 1.5), reset=[False, True]))
    assert later["height"][:, MIDDLE - 7].tolist() == pytest.approx([1.4, -1])
    pipeline(at((2.5, 0.3, 1), (1e3, 0, 1)))
    back = pipeline(at((1.2, 0.3, 1), (1.2, 0.3, 1)))
    assert back["valid"][:, MIDDLE - 7].tolist() == [False, False]
    assert back["height"][:, MIDDLE].tolist() == pytest.approx([1, 1])


def test_a_pose_that_is_no_number_counts_as_the_last_and_keeps_the_map():
    pipeline = mapper(sensor=camera(fov=30), fill=-1)
    pipeline(at((0.5, 0.3, 1)))
    last = pipeline(at((1.2, 0.3, 1.5)))["height"]
    for state in (at((math.nan, 0.3, 1.5)), at((1.2, 0.3, 1.5), turn=(0, 0, 0, 0)), at((1.2, 0.3, 1.5))):
        torch.testing.assert_close(pipeline(state)["height"], last)
    assert last[0, MIDDLE - 7] == pytest.approx(1.4)


def test_one_outlier_is_rejected_and_a_change_that_lasts_gets_through():
    pipeline, crates = mapper(), [AWAY, (-3, 0, 0), AWAY, *[(-3, 0, 0)] * 4]
    heights = [float(pipeline(at((-3, 0, 1), crate=crate))["height"][0, MIDDLE]) for crate in crates]
    assert heights == pytest.approx([1, 1, 1, 1, 1, 0.6, 0.6], abs=0.002)


@pytest.mark.parametrize("rays", [0, 128])
def test_rays_wear_away_what_has_gone_from_ground_that_no_point_falls_on(rays):
    pipeline = mapper(sensor=camera(pitch=20, fov=40), rays=rays, extent=3.0)
    top = pipeline(at((-3.6, 0, 0.75), crate=(-2.9, 0, 0)))[0, None]
    assert top["height"][0, MIDDLE + 7] == pytest.approx(0.35)
    for _ in range(25):
        last = pipeline(at((-3.6, 0, 0.75)))
    assert last["valid"][0, MIDDLE + 7] == (not rays)


def test_an_obstacle_keeps_its_height_when_only_its_foot_is_still_in_sight():
    pipeline, face = mapper(sensor=camera(pitch=45, fov=40), points=[(0.56, 0)]), (-2.3, 0, 0.4)
    assert pipeline(at((-3, 0, 1.3), crate=face))["height"].item() == pytest.approx(0.5, abs=0.02)
    for _ in range(8):
        last = pipeline(at((-3, 0, 0.6), crate=face))
    assert last["height"].item() == pytest.approx(-0.2, abs=0.02)


def test_a_ceiling_is_no_ground_and_a_deep_drop_is_a_miss():
    under = at((-3, 0, 0.3), crate=(-3, 0, 1.3))
    both = [camera(), camera(pitch=-90)]
    assert mapper(sensor=both)(under.copy())["height"][0, MIDDLE] == pytest.approx(0.3)
    assert mapper(sensor=both, ceiling=1.0)(under)["height"][0, MIDDLE] == pytest.approx(-0.6)
    deep = mapper(max_distance=0.8)(at((-3, 0, 1)))
    assert not deep["valid"].any()
    assert (deep["height"] == 0.8).all()


def test_late_frames_land_where_they_were_taken_and_count_once_however_often_they_are_read():
    sensor = camera(num_envs=1, period=3)
    once, twice = (mapper(nn.Latency(steps=2), sensor=sensor) for _ in range(2))
    scan = torchray.HeightScan(SCENE, torchray.Mount("torso"), SCAN, max_distance=2)
    for step in range(8):
        state = at((0.1 * step - 0.313, 0.011, 1 + 0.05 * step), step=step)
        twice(state.copy())
        own, again = once(state.copy()), twice(state.copy())
        assert all(torch.equal(own[key], again[key]) for key in once.out_keys)
        assert own["valid"].sum() > 150
        assert ((own["height"] - scan(state)["height"]).abs() < 0.01)[own["valid"]].float().mean() > 0.97


def test_a_cloud_in_the_bodys_frame_can_leave_the_robot_out():
    state, limb = at((-3, 0, 1), crate=(-3, 0, 0), turn=about("z", 30)), ((-0.25, -0.25, -0.9), (0.25, 0.25, 0))
    own = mapper(nn.Points(frame="torso", moved=True), nn.CropBox(*limb, invert=True))(state)
    assert not own["valid"][0, MIDDLE]
    assert own["valid"].sum() > 100
    assert (own["height"][own["valid"]] - 1).abs().max() < 1e-5


def test_odometry_wanders_as_the_root_of_the_distance_and_not_while_the_robot_stands():
    """Only the first frame is taken, so its floor and its kerb show the error since."""
    envs, points = 200, patterns.grid(size=(0.6, 0), resolution=0.005)
    lens = torchray.Pinhole.from_fov(width=128, height=4, horizontal_deg=60)
    mount = torchray.Mount("torso", rpy_deg=(0, 90, 90))
    sensor = torchray.DepthCamera(SCENE, mount, lens, max_distance=9, num_envs=envs, period=100)

    def after_walking(place, **drift):
        pipeline = mapper(sensor=sensor, envs=envs, points=points, **drift)
        heights = [pipeline(at(*[np.add(place, (x, 0, 0))] * envs))["height"] for x in (0, 0, 0.125, 0)]
        assert torch.equal(heights[0], heights[1])
        return heights[-1]

    assert after_walking((-3, 0.02, 1), drift=(0, 0, 0.02))[:, 60].std() == pytest.approx(0.01, rel=0.2)
    on_the_kerb = after_walking((0.8, 0.3, 1), drift=(0.08, 0, 0)) < 0.95
    assert (0.005 * on_the_kerb.sum(1)).std() == pytest.approx(0.04, rel=0.2)


def test_a_drifting_heading_turns_what_is_remembered_and_not_what_is_in_sight():
    def wrong(period):
        pipeline = mapper(sensor=camera(num_envs=8, period=period), envs=8, yaw_drift_deg=60)
        for x in (0.013, -3, 0.013) if period == 1 else (0.013, -0.1, 0.013):
            own = pipeline(state := at(*[(x, 0.011, 1)] * 8))
        expected = torchray.HeightScan(SCENE, torchray.Mount("torso"), SCAN, max_distance=2)(state.copy())["height"]
        return ((own["height"] - expected).abs() > 0.02)[own["valid"]].float().mean()

    assert wrong(1) < 0.015
    assert wrong(100) > 0.05


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_copied_and_configured_maps_go_on_alike(backend):
    pipeline = mapper(sensor=camera(fov=50), drift=0.01, yaw_drift_deg=1)
    twins = [torchray.from_config(json.loads(json.dumps(pipeline.config())), SCENE), pipeline]
    for twin in twins:
        twin(at((0.513, 0.311, 1)))
    twins[1:] = (
        pickle.loads(pickle.dumps(pipeline)),
        torch.compile(copy.deepcopy(pipeline), fullgraph=True, backend=backend),
    )
    for step in range(3):
        state = at((0.213 - 0.1 * step, 0.111, 1), reset=step == 2)
        torch.manual_seed(step)
        expected = pipeline(state.copy())
        for twin in twins:
            torch.manual_seed(step)
            torch.testing.assert_close(twin(state.copy()).to_dict(), expected.to_dict())


def test_a_checkpoint_refuses_another_scan_or_cell_and_takes_another_drift():
    saved = mapper().state_dict()
    mapper(drift=0.1).load_state_dict(saved)
    for other in (mapper(points=SCAN.flip(0)), mapper(size=0.05), mapper(noise=0.02)):
        with pytest.raises((TorchrayError, RuntimeError), match="stages"):
            other.load_state_dict(saved)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mapper(nn.Points(frame="torso")), "moved=True"),
        (lambda: mapper(extent=1.5), "at least 2.05"),
        (lambda: mapper(points=SCAN.T), r"\[n, 2\] or \[n, 3\]"),
        (lambda: mapper(size=1e-4), "raise size"),
        (lambda: nn.ElevationMap(SCAN, frame="world"), "frame is the body"),
        (lambda: torchray.Pipeline(camera(), nn.ElevationMap(SCAN, frame="tors"), num_envs=1), "'torso'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TorchrayError, match=message):
        mistake()
