"""After any sequence of writes, a world gives what a scene built afresh gives, and its trees stay tight."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import torchray
from tests.conftest import Kernel
from tests.helpers import CUBE_FACES, CUBE_VERTICES, DOWN, X, cast, close, floats, grid_mesh, posed, run
from torchray import HeightField, Mesh, Scene, TorchrayError, UnsupportedError
from torchray_kernels import layout

ENVS = 3
OUTPUTS = ["distance", "normal", "geom_id", "body_id", "face_id"]
PRIMITIVES = ["sphere", "capsule", "ellipsoid", "cylinder", "box"]
REFERENCE = Kernel("reference", "cpu")


class Mirror:
    """A world, and plain arrays that each write to it is repeated on."""

    def __init__(self, rng, kernel, count):
        self.rng, self.device, line = rng, kernel.device, np.linspace(-1.5, 1.5, 6)
        self.meshes = [Mesh(CUBE_VERTICES * rng.uniform(0.2, 0.6, 3), CUBE_FACES) for _ in range(3)]
        self.fields = [HeightField(rng.uniform(0, 1, shape), half_size=(2, 3)) for shape in ((6, 7), (3, 4), (5, 2))]
        self.sheet = grid_mesh(line, line, 0 * line)
        shapes = [(*PRIMITIVES, self.meshes[0])[i % 6] for i in range(count)]
        self.shapes = [*shapes, self.fields[0], self.fields[0], self.sheet, "plane", "box"]
        self.names = [*(f"rock{i}" for i in range(count)), "hills", "twin", "sheet", "floor", "wall"]
        self.body, n = [*(i % 5 // 3 * (1 + i % 2) for i in range(count)), 0, 0, 1, 0, 0], count + 5
        first = {name: self.draw(name, (n,)) for name in ("size", "pos", "quat")}
        first["pos"][-2], first["quat"][-2], first["size"][-2] = (0, 0, -3), (1, 0, 0, 0), 0
        first |= {"mesh": np.zeros(n, int), "field": np.zeros(n, int), "visible": np.ones(n, bool)}
        self.values = {name: np.array([value] * ENVS) for name, value in first.items()}
        self.heights, self.vertices = (np.array([x] * ENVS) for x in (self.fields[0].heights, self.sheet.vertices))
        placed = {name: first[name] for name in ("size", "pos", "quat")}
        banks = {"meshes": self.meshes, "fields": self.fields}
        self.scene = Scene.from_arrays(self.shapes, **placed, **banks, body=self.body, geom_names=self.names)
        self.scene = self.scene.with_variables(
            num_envs=ENVS, geoms=["rock.*", "hills", "sheet", "floor"], heights="hills", vertices="sheet"
        )
        self.scene.variables.to(kernel.device).kernel = kernel.name

    def draw(self, name, shape):
        rng = self.rng
        return {
            "size": lambda: rng.uniform(0.2, 0.7, (*shape, 3)),
            "pos": lambda: rng.uniform(-1, 1, (*shape, 3)) * (5, 5, 1.5),
            "quat": lambda: rng.normal(size=(*shape, 4)),
            "visible": lambda: rng.random(shape) < 0.7,
        }.get(name, lambda: rng.integers(3, size=shape))()

    def write(self):
        """One at random, with rows in any of their forms."""
        rng = self.rng
        mask, form = rng.random(ENVS) < 0.6, rng.integers(3)
        rows = (
            None
            if form == 0
            else torch.tensor(mask, device=self.device)
            if form == 1
            else rng.permutation(mask.nonzero()[0])
        )
        ids, lead = np.arange(ENVS) if form == 0 else mask.nonzero()[0] if form == 1 else rows, ()
        lead = (len(ids) if form == 2 else ENVS,) if rng.random() < 0.75 else lead

        def in_rows(values):
            return values[mask] if lead and form == 1 else values

        name = rng.choice(["size", "pos", "pos", "quat", "visible", "mesh", "field", "heights", "vertices"])
        if name == "heights":
            heights = rng.uniform(-0.5, 1.5, (*lead, 6, 7))
            self.scene.set_heights("hills", heights, rows=rows)
            self.heights[ids], self.values["field"][ids, self.names.index("hills")] = in_rows(heights), 0
        elif name == "vertices":
            vertices = self.sheet.vertices.numpy() + rng.normal(0, 0.2, (*lead, 36, 3)) + rng.normal(size=3)
            self.scene.set_vertices("sheet", vertices, rows=rows)
            self.vertices[ids] = in_rows(vertices)
        else:
            rocks = len(self.names) - 5
            able = {
                "size": [i for i in range(rocks) if i % 6 < 5],
                "mesh": range(5, rocks, 6),
                "field": [rocks],
                "visible": [*range(rocks), rocks, rocks + 2, rocks + 3],
            }.get(name, [*range(rocks), rocks, rocks + 2])
            geoms = rng.permutation(able)[: rng.choice([1, 3, 999])]
            values = self.draw(name, (*(lead or [1]), len(geoms)))
            self.scene.set_geom([self.names[i] for i in geoms], rows=rows, **{name: values})
            self.values[name][ids[:, None], geoms] = in_rows(values)

    def afresh(self, env):
        own, values = HeightField(self.heights[env], half_size=(2, 3)), {k: v[env] for k, v in self.values.items()}
        shapes = [
            shape
            if isinstance(shape, str)
            else Mesh(self.vertices[env], shape.faces)
            if shape is self.sheet
            else self.meshes[mesh]
            if isinstance(shape, Mesh)
            else [own, *self.fields[1:]][field]
            for shape, mesh, field in zip(self.shapes, values["mesh"], values["field"], strict=True)
        ]
        placed = {name: values[name] for name in ("size", "pos", "quat")}
        return Scene.from_arrays(shapes, **placed, body=self.body).select(geoms=values["visible"])


def agree(mirror, sensor, selected, rays=200):
    rng = mirror.rng
    origins = rng.uniform(-1, 1, (ENVS, rays, 3)) * (7, 7, 1) + (0, 0, 4)
    state = posed(rng.uniform(-1, 1, (ENVS, 2, 3)), rng.normal(size=(ENVS, 2, 4)))
    state.update({"origins": floats(origins), "directions": floats(mirror.draw("pos", (ENVS, rays)) - origins)})
    hits = run(sensor, state.copy())
    for env in range(ENVS):
        fresh = torchray.RayCast(mirror.afresh(env).select(geoms=selected), max_distance=30, outputs=OUTPUTS)
        expected = fresh(state[env : env + 1].copy())
        assert len(expected["geom_id"].unique()) > 5
        for name in OUTPUTS:
            close(hits[name][env], expected[name][0], 2e-3)


@pytest.mark.parametrize(("seed", "count"), [(0, 12), (1, 130)])
def test_any_sequence_of_writes_gives_a_scene_built_afresh(kernel, seed, count):
    rng, interpreted = np.random.default_rng(seed), kernel == Kernel("triton", "cpu")
    mirror = Mirror(rng, kernel, count)
    selected = rng.random(count + 5) < 0.9
    selected[-5:] = True
    sensor = torchray.RayCast(mirror.scene.select(geoms=selected), max_distance=30, outputs=OUTPUTS, kernel=kernel.name)
    sensor.to(kernel.device)
    for _ in range(1 if interpreted else 4):
        for _ in range(12):
            mirror.write()
        agree(mirror, sensor, selected, 64 if interpreted else 200)
    # Unlike the tensor itself, a copy is read in full.
    torchray.ops.check_geometry(mirror.scene.geometry(kernel.device), mirror.scene.variants.clone())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_sensor_follows_any_sequence_of_writes(kernel, backend):
    mirror = Mirror(np.random.default_rng(2), kernel, 18)
    sensor = torchray.RayCast(mirror.scene, max_distance=30, outputs=OUTPUTS, kernel=kernel.name).to(kernel.device)
    compiled = torch.compile(sensor, fullgraph=True, backend=backend)
    for _ in range(3):
        agree(mirror, compiled, np.ones(23, bool), 64)
        for _ in range(10):
            mirror.write()


def test_a_saved_or_pickled_world_has_every_write(tmp_path):
    mirror = Mirror(np.random.default_rng(3), Kernel("auto", "cpu"), 18)
    for _ in range(40):
        mirror.write()
    mirror.scene.save(tmp_path / "world.npz")
    for scene in (Scene.load(tmp_path / "world.npz"), pickle.loads(pickle.dumps(mirror.scene))):
        mirror.scene, kept = scene, copy.deepcopy((mirror.values, mirror.heights, mirror.vertices))
        for _ in range(2):
            agree(mirror, torchray.RayCast(scene, max_distance=30, outputs=OUTPUTS), np.ones(23, bool))
            for _ in range(5):
                mirror.write()
        mirror.values, mirror.heights, mirror.vertices = kept


def forest(kernel, trees, envs=2):
    names = [f"tree{i}" for i in range(trees)]
    scene = Scene.from_arrays(["box"] * trees, size=np.full((trees, 3), 0.1), geom_names=names)
    scene = scene.with_variables(num_envs=envs, geoms="tree.*")
    scene.variables.to(kernel.device).kernel = kernel.name
    return scene


def lowest_sides(scene, trees):
    """The mean side of the lowest nodes' boxes, by environment."""
    words = scene.variants[:, :-trees].cpu().flatten(1).unflatten(1, (-1, layout.NODE_WORDS))[:, -trees // 8 :]
    centre, half = words.view(torch.float32)[..., : layout.NODE_LINKS].unflatten(-1, (2, 3, 8)).unbind(2)
    return ((centre + half).amax(-1) - (centre - half).amin(-1))[..., :2].mean((1, 2))


def test_a_tree_is_refitted_for_small_moves_and_rebuilt_for_large_ones_in_those_rows_alone(kernel):
    trees, rng = 256, np.random.default_rng(0)
    scene, places = forest(kernel, trees), rng.uniform(0, 16, (trees, 3)) * (1, 1, 0)
    scene.set_geom("tree.*", pos=places)
    before, leaves = scene.variants.clone(), scene.variants[:, -trees:, layout.GEOM_PLACE]
    # Eight of them cover 8 m2, and eight at random all 256.
    assert (lowest_sides(scene, trees) < 3.2).all()
    scene.set_geom("tree.*", rows=[1], pos=places + rng.normal(0, 0.05, places.shape))
    assert torch.equal(leaves, before[:, -trees:, layout.GEOM_PLACE])
    assert not torch.equal(scene.variants[1], before[1])
    scene.set_geom("tree.*", rows=torch.tensor([False, True], device=kernel.device), pos=rng.permutation(places))
    assert (lowest_sides(scene, trees) < 3.2).all()
    assert torch.equal(scene.variants[0], before[0])


def test_geoms_that_all_lie_in_one_place_or_far_away_are_found(kernel):
    scene, places = forest(kernel, 70, 1), np.zeros((70, 3))
    places[::2], places[41] = (0, 0, -1e6), (3, 0, 0)
    scene.set_geom("tree.*", pos=places)
    hits = cast(kernel, scene, [(0, 0, 1), (3, 0, 1), (1, 0, 1)], DOWN)
    close(hits["geom_id"], [1, 41, -1])


@pytest.mark.parametrize("variable", [False, True])
def test_a_crowd_is_culled_by_body_and_nothing_in_reach_is_lost(kernel, variable):
    rng, bodies = np.random.default_rng(0), 80
    geoms, cube = 2 * bodies, Mesh(CUBE_VERTICES * 0.3 + 0.5, CUBE_FACES)
    scene = Scene.from_arrays(
        [(*PRIMITIVES, cube)[i % 6] for i in range(geoms)],
        size=rng.uniform(0.2, 0.6, (geoms, 3)),
        pos=rng.normal(0, 1, (geoms, 3)),
        quat=rng.normal(size=(geoms, 4)),
        body=1 + rng.permutation(geoms) // 2,
    )
    pos = rng.uniform(-1, 1, (2, bodies, 3)) * (9, 9, 1)
    pos[:, 0], pos[0, 1] = 0, np.nan
    state, seen = posed(pos, rng.normal(size=(2, bodies, 4))), scene.select(exclude_bodies=[1])
    lens = torchray.Pinhole.from_fov(width=16, height=8, horizontal_deg=100)
    own = seen.with_variables(num_envs=2, geoms=range(0, geoms, 3)) if variable else seen
    state["body_quat"][:, 1] = floats([(1, 0, 0, 0), (0.4, 0, 0, 0.9)])
    ours, expected = (
        run(
            torchray.DepthCamera(
                world, torchray.Mount(1), lens, max_distance=6, limit="depth", outputs=["depth", "geom_id"], kernel=name
            ).to(device),
            state.copy(),
        )
        for world, (name, device) in ((own, kernel), (seen, REFERENCE))
    )
    assert len(expected["geom_id"].unique()) > 12
    close(ours["geom_id"], expected["geom_id"])
    close(ours["depth"], expected["depth"], 1e-4)


def along_x(scene, y=0):
    rays = {"origins": floats([[(0, y, 0)]] * ENVS), "directions": floats([[X]] * ENVS)}
    return torchray.RayCast(scene, max_distance=20)(TensorDict(rays, batch_size=[ENVS]))["distance"][:, 0]


def posts():
    shapes = ["box", "box", "box", Mesh(CUBE_VERTICES, CUBE_FACES), HeightField(np.zeros((2, 3)), half_size=(1, 1))]
    pos, names = [(5, 9 * i, 0) for i in range(5)], ["post0", "post1", "post2", "sheet", "hills"]
    scene = Scene.from_arrays(shapes, size=np.ones((5, 3)), pos=pos, geom_names=names)
    return scene.with_variables(num_envs=ENVS, geoms=".*", vertices="sheet", heights="hills")


def test_values_follow_the_order_of_the_names_and_one_axis_is_that_of_the_geoms():
    scene = posts()
    scene.set_geom(["post2", "post[01]"], size=[(3, 1, 1), (1, 1, 1), (2, 1, 1)])
    close([along_x(scene, 9 * i) for i in range(3)], [[4], [3], [2]])
    scene.set_geom("post.*", rows=[2], visible=[True, False, True])
    close(along_x(scene, 9), [3, 3, 20])
    scene.set_geom("post0", size=floats([(1, 1, 1), (2, 1, 1), (3, 1, 1)]))
    close(along_x(scene), [4, 3, 2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.set_geom("post.*", pos=np.ones((2, 3))), TorchrayError, r"\[3, 3, 3\].*or \[3, 3\] for all rows"),
        (lambda s: s.set_geom(["post0", "post.*"], visible=False), TorchrayError, "each geom once"),
        (
            lambda s: s.set_geom("post.*", pos=(9, 0, 0), size=np.eye(3) + np.c_[[1, 1, 0]]),
            TorchrayError,
            "'post2' cannot",
        ),
        (lambda s: s.set_geom(["post0", "sheet"], size=(2, 2, 2)), TorchrayError, "'sheet' is a mesh"),
        (lambda s: s.set_geom({"post0", "post1"}, visible=[True, False]), TorchrayError, "a set has no order"),
        (lambda s: s.set_geom("post0", size=[torch.ones(3)] * 3), TorchrayError, "torch.stack"),
        (lambda s: s.set_geom("sheet", mesh=0), TorchrayError, "with its own vertices"),
        (lambda s: s.set_geom("hills", mesh=0), TorchrayError, "hfield, which has no mesh"),
        (lambda s: s.set_geom("hills", field=1), TorchrayError, "field=1; the scene has 1 fields"),
        (lambda s: s.set_vertices("post0", CUBE_VERTICES), UnsupportedError, r"with_variables\(vertices=\['post0'\]"),
        (lambda s: s.set_vertices("sheet", np.ones((7, 3))), TorchrayError, r"\[3, 8, 3\].*got \[7, 3\]"),
        (lambda s: s.set_vertices("sheet", np.full((8, 3), np.nan)), TorchrayError, "finite"),
        (lambda s: s.set_heights("hills", np.full((1, 2, 3), np.inf), rows=[1]), TorchrayError, "finite"),
    ],
)
def test_a_bad_write_is_refused_and_changes_nothing(change, error, message):
    scene = posts()
    before = scene.variants.clone()
    with pytest.raises(error, match=message):
        change(scene)
    assert torch.equal(scene.variants, before)
    close([along_x(scene), along_x(scene, 27)], 4)


def test_writes_to_many_geoms_and_to_shapes_read_nothing_from_the_device():
    scene = posts()
    torchray.RayCast(scene, max_distance=20).to("meta")
    mask = torch.ones(ENVS, dtype=torch.bool, device="meta")
    scene.set_geom("post.*", rows=mask, pos=torch.ones(ENVS, 3, 3, device="meta"))
    scene.set_heights("hills", torch.ones(ENVS, 2, 3, device="meta"), rows=mask)
    scene.set_vertices("sheet", torch.ones(ENVS, 8, 3, device="meta"), rows=mask)
    assert scene.variants.is_meta


def test_unusable_values_that_no_one_could_check_hide_their_geom_in_their_row(kernel):
    scene = posts()
    variables = scene.variables.to(kernel.device)
    variables.kernel, bad = kernel.name, floats([1, np.nan, 1])[:, None, None]
    variables.follow([0], {"size": bad * torch.ones(3)})
    variables.follow([1], {"quat": bad * floats([1, 0, 0, 0])})
    variables.follow([2], {"pos": bad * floats([5, 18, 0])})
    variables.set_shape(3, None, bad * floats(CUBE_VERTICES), by_user=False)
    origins = [[(0, 9 * i, 0) for i in range(4)]] * ENVS
    close(cast(kernel, scene, origins, X, posed(np.zeros((ENVS, 0, 3))))["distance"], [[4], [100], [4]])


def test_heights_are_kept_once_until_rows_differ_and_a_captured_graph_refuses_that():
    field = HeightField(np.zeros((300, 300)), half_size=(1, 1))
    large = Scene.from_arrays([field]).with_variables(num_envs=4096, heights=[0])
    large.set_heights(0, np.ones((300, 300)))
    with pytest.raises(UnsupportedError, match="bytes of surfaces"):
        large.set_heights(0, np.zeros((300, 300)), rows=[5])
    close(cast(Kernel("warp", "cpu"), large, [[(0, 0, 3)]] * 4096, DOWN, posed(np.zeros((4096, 0, 3))))["distance"], 2)
    scene = posts()
    sensor = torchray.RayCast(scene, max_distance=20)
    vars(sensor.world.geometry[-1])[torchray.ops.CAPTURED] = True
    with pytest.raises(UnsupportedError, match="once before the capture"):
        scene.set_heights("hills", np.ones((2, 3)), rows=[1])


@pytest.mark.parametrize("height", [12, 60])
def test_a_scan_deep_in_a_terrain_from_the_bank_reads_its_surface(height):
    levels = [HeightField(np.full((5, 7), z), half_size=(4, 4)) for z in (0, height)]
    scene = Scene.from_arrays(levels[:1], fields=levels, body_names=["world", "foot"]).with_variables(
        num_envs=2, geoms=[0]
    )
    scan = torchray.HeightScan(scene, torchray.Mount("foot"), [(0.1, 0.2)], max_distance=50)
    scene.set_geom(0, field=[0, 1])
    close(scan(posed([(0, 0, 1)] * 2))["height"][:, 0], [1, 1 - height], 1e-4)
