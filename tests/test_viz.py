"""Pictures, plots and PLY files."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.helpers import FLOOR, about, close, free_body, posed, scene_of, wall
from torchray import Mount, TorchrayError, patterns, viz
from torchray.viz import colours, render, sheet
from torchray.viz.probe import probe

STEP = '<geom name="step" type="box" size="0.5 0.5 0.2" pos="0.75 0.65 0.2"/>'
SCENE = scene_of(FLOOR + STEP + free_body("robot", '<geom name="hull" size="0.15" pos="-0.3 0 0"/>'))
STATE = posed([(0, 0, 1), (0.1, 0.1, 1.2)])
LENS = torchray.Pinhole.from_fov(width=3, height=8, vertical_deg=100)
GRID = patterns.grid(size=(1.6, 1.0), resolution=0.1)


def sensor_of(kind, **options):
    options = {"max_distance": 4} | options
    if kind == "camera":
        return torchray.DepthCamera(SCENE, Mount("robot", quat=about("y", 20)), LENS, **options)
    if kind == "lidar":
        return torchray.Lidar(SCENE, Mount("robot"), patterns.os0(beams=32, columns=512), **options)
    return torchray.HeightScan(SCENE, [Mount("robot"), Mount("robot", pos=(0, 0, 0.5))], GRID, lift=0.2, **options)


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib", reason="matplotlib is not installed").use("agg")
    from matplotlib import pyplot

    yield pyplot
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def area(image, colour):
    return (np.abs(np.array(image, int) - colour).max(-1) <= 2).sum()


@pytest.mark.parametrize("kind", ["camera", "lidar", "scan"])
def test_a_ply_holds_the_valid_points(kind, tmp_path):
    trimesh = pytest.importorskip("trimesh", reason="trimesh is not installed")
    seen = sensor_of(kind, outputs=["point"], max_distance=4 if kind == "camera" else 1.2)(STATE.clone())
    points = seen["point"].movedim(1, -1)[:, None] if kind == "camera" else seen["point"]
    assert 0 < seen["valid"].sum() < seen["valid"].numel()
    viz.save_ply(path := tmp_path / "nuage é.ply", seen["point"], valid=seen["valid"])
    assert np.array_equal(trimesh.load(path, process=False).vertices, points[seen["valid"]].numpy())
    viz.save_ply(path, [(1, 2, 3), (0, np.nan, 0), (np.inf, 0, 0)])
    assert trimesh.load(path, process=False).vertices.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("kind", ["camera", "lidar", "scan"])
def test_the_hits_that_are_drawn_are_the_sensors_reading(kind):
    sensor = sensor_of(kind)
    seen, values = sensor(STATE.clone())[1], sheet.ray_values(probe(sensor, STATE, 1))
    close(np.sort(values[~np.isnan(values)]), seen[sensor.out_keys[0]][seen["valid"]].sort().values)


def test_a_scans_picture_has_forward_at_the_top_and_left_on_the_left():
    scan = torchray.HeightScan(SCENE.select(exclude_bodies=["robot"]), Mount("robot"), GRID, max_distance=4)
    for turn, corner in ((0, (-1, -1)), (90, (-1, 1))):
        seen = probe(scan, posed([(0, 0, 1)], [about("z", turn)]), 0)
        image = np.array(sheet.reading(seen, 0.6, 1.0, (200, 200))[0])
        step = np.argwhere(np.abs(image - colours.SCALE[0]).max(-1) <= 2)
        assert (np.sign(step - 100) == corner).all()
        assert len(step) > 200


def test_hits_are_drawn_where_they_are_and_hidden_where_they_are_hidden():
    scene = scene_of('<geom size="0.2" pos="1 0 1"/>' + free_body("robot"))
    lens = torchray.Pinhole.from_fov(width=8, height=8, horizontal_deg=8)
    seen = probe(torchray.DepthCamera(scene, Mount("robot"), lens, max_distance=4), STATE, 0)

    def pixels_of_hits(turn_deg):
        eye = render._eye(seen, scene, torch.tensor([1.0, 0, 1]), 0.6, turn_deg, (100, 100))
        black, white = (np.array(render._draw(seen, scene, eye, np.full((64, 3), grey))) for grey in (0, 255))
        return np.argwhere((black != white).any(-1))

    # From behind the sensor and 26 degrees up, looking at the ball's centre. Its radius is 18 pixels.
    close(pixels_of_hits(180).mean(0), (49.5 + 18 * np.sin(np.radians(26)), 49.5), 1.5)
    assert not len(pixels_of_hits(20))


def test_a_ceiling_is_cut_away():
    lid = '<geom type="box" size="50 50 0.1" pos="0 0 1.4"/>'
    scene = scene_of(FLOOR + lid + free_body("robot"))
    seen = probe(torchray.HeightScan(scene, Mount("robot"), GRID, max_distance=4), STATE, 0)
    assert area(render.overview(seen, scene, (200, 200), np.full((len(GRID), 3), (255, 0, 255))), (255, 0, 255)) > 500


def test_a_snapshot_shows_the_frame_and_what_is_excluded():
    lidar = torchray.Lidar(
        SCENE.select(exclude_bodies=["robot"]), Mount("robot"), patterns.Beams(0, -1), max_distance=4
    )
    plain, with_robot = viz.snapshot(lidar, STATE, env=1), viz.snapshot(lidar, STATE, env=1, scene=SCENE)
    assert all(area(plain, colour) > 100 for colour in colours.AXES)
    red, green, _ = np.array(with_robot, int).T
    assert (green - red > 25).sum() > (np.diff(np.array(plain, int)[..., :2]) > 25).sum() + 3000
    with pytest.raises(TorchrayError, match="env must be a whole number from 0 to 1"):
        viz.snapshot(lidar, STATE, env=2)
    with pytest.raises(TorchrayError, match="selected from"):
        viz.snapshot(lidar, STATE, scene=scene_of(wall(1)))


@pytest.mark.parametrize("case", ["empty scene", "bad pose", "no poses"])
def test_a_snapshot_of_nothing_still_shows_that(case):
    scene = SCENE if case == "bad pose" else scene_of("")
    state = posed([(np.nan, 0, 1)], [(0, 0, 0, 0)]) if case == "bad pose" else TensorDict(batch_size=[1])
    mount = Mount(len(scene.body_names) - 1)
    sensor = torchray.HeightScan(scene, mount, GRID, max_distance=4)
    if case == "empty scene":
        sensor = torchray.DepthCamera(scene, mount, LENS, max_distance=4)
    assert area(viz.snapshot(sensor, state).crop((0, 0, 490, 290)), colours.NO_RETURN) > 200


def test_a_depth_grid_has_a_row_per_history_and_one_scale(pyplot):
    depth = torch.rand(2, 3, 4, 5, requires_grad=True)
    figure = viz.plot_depth(depth, valid=depth < 0.9, titles=[*"abcde", "$x^{"])
    shown = [axes.images[0] for axes in figure.axes[:6]]
    assert figure.axes[3].get_subplotspec().get_geometry() == (2, 3, 3, 3)
    close(np.stack([each.get_array().filled(9) for each in shown]), torch.where(depth < 0.9, depth, 9).flatten(0, 1))
    assert {each.get_clim() for each in shown} == {(depth.min().item(), depth[depth < 0.9].max().item())}


def test_ranges_are_plotted_as_an_image_or_at_their_angles(pyplot):
    beams, ranges = patterns.spinning(elevations_deg=[5, -5], columns=3, horizontal_deg=90), torch.rand(2, 3)
    close(viz.plot_range(ranges).axes[0].images[0].get_array(), ranges)
    axes = viz.plot_range(ranges, beams=beams).axes[0]
    close(axes.collections[0].get_offsets(), [(around, up) for up in (5, -5) for around in (45, 0, -45)])
    close(axes.collections[0].get_array(), ranges.flatten())
    assert axes.xaxis_inverted()
    assert {"45°", "0°", "15°"} < {tick.get_text() for tick in axes.get_xticklabels()}


def test_labels_keep_their_colours_and_are_named(pyplot):
    points, labels = torch.tensor([[0.0, 0, 0], [1, 0, 1], [2, 0, 2], [3, 0, 3]]), torch.tensor([7, 2, 7, -1])
    figure = viz.plot_points(points, valid=labels >= 0, labels=labels, names={7: "mug"})
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["2", "mug"]
    dots, alone = figure.axes[0].collections[0], viz.plot_points(points[:1], labels=labels[:1]).axes[0].collections[0]
    keys = [line.get_color() for line in figure.axes[0].lines]
    close(dots.to_rgba(dots.get_array()), [keys[1], keys[0], keys[1]])
    close(alone.to_rgba(alone.get_array()), keys[1:])


def test_grids_and_maps_are_plotted_where_they_are(pyplot):
    grid = torch.zeros(4, 3, 2, dtype=torch.bool)
    grid[(0, 3), 2, 0] = True
    image = viz.plot_voxels(grid, (0, 0, -1), (1, 3, 1)).axes[0].images[0]
    assert image.get_array().filled(9).tolist() == [[9, 9], [9, 9], [0.75, 9]]
    assert (image.origin, list(image.get_extent())) == ("lower", [0, 1, 0, 3])
    viz.plot_voxels(grid & False, (0, 0, -1), (1, 3, 1)).canvas.draw()
    scan = patterns.grid(size=(2, 1), resolution=1).flip(0)
    figure = viz.plot_elevation(scan[:, 0], scan, valid=scan[:, 1] > 0, variance=torch.full((6,), 4e-4))
    close(figure.axes[0].collections[0].get_array().filled(9).ravel(), [9, 9, 9, -1, 0, 1])
    close(figure.axes[1].collections[0].get_array().compressed(), 2)
    rings = patterns.rings([1], points=5)
    close(viz.plot_elevation(torch.ones(6), rings).axes[0].collections[0].get_offsets(), rings)


def test_heights_and_points_are_plotted_where_they_are(pyplot):
    seen = sensor_of("scan", outputs=["height", "point"])(STATE.clone())[0]
    for mount, axes in enumerate(viz.plot_heights(seen["height"], GRID).axes[:2]):
        close(axes.collections[0].get_offsets(), GRID.flip(1))
        close(axes.collections[0].get_array(), seen["height"][mount])
        assert axes.xaxis_inverted()
    dots = viz.plot_points(seen["point"], valid=seen["valid"]).axes[0].collections[0]
    plotted = np.c_[dots.get_offsets(), dots.get_array()]
    assert sorted(plotted.tolist()) == sorted(seen["point"].reshape(-1, 3).tolist())
    assert not len(viz.plot_points(seen["point"], valid=~seen["valid"]).axes[0].collections[0].get_offsets())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: viz.plot_depth(torch.zeros(4096, 1, 4, 4)), "up to 64 images"),
        (lambda: viz.plot_depth(torch.zeros(2, 4, 4), valid=torch.ones(4, 4)), "valid must have the shape"),
        (lambda: viz.plot_depth(torch.zeros(0, 4, 4)), "depth must have the shape"),
        (lambda: viz.plot_depth({"depth": 1}), "must be a tensor"),
        (lambda: viz.plot_range(torch.zeros(2, 16, 9)), "pick one environment"),
        (lambda: viz.plot_range(torch.zeros(16, 9), beams=patterns.vlp16()), "16 rings by 9 columns"),
        (lambda: viz.plot_heights(torch.zeros(5), GRID), "points must have the shape"),
        (lambda: viz.plot_points(torch.zeros(5, 2)), "points must have the shape"),
        (lambda: viz.plot_points(torch.zeros(5, 3), labels=torch.ones(4)), "labels must have the shape"),
        (lambda: viz.plot_voxels(torch.zeros(2, 4, 4, 4), (0, 0, 0), (1, 1, 1)), "pick one environment"),
        (lambda: viz.save_ply("unwritten.ply", torch.zeros(5, 3), valid=torch.ones(4)), "valid must have the shape"),
    ],
)
def test_what_cannot_be_shown_is_refused(call, message, pyplot):
    with pytest.raises(TorchrayError, match=message):
        call()
