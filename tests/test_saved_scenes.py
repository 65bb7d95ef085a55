"""`Scene.save` and `Scene.load`, and pickles that are not whole."""

import copy
import io
import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import torchray
from tests.conftest import Kernel
from tests.helpers import (
    CUBE_FACES,
    CUBE_VERTICES,
    DOWN,
    cast,
    close,
    data_at,
    menagerie,
    mj_rays,
    posed,
    rays_from_above,
    scattered_qpos,
    scene_of,
    state_from,
)
from torchray import Mount, Pinhole, Scene, TorchrayError, UnsupportedError

CPU = Kernel("warp", "cpu")
# Written by `small_scene().save` in format 1. Never write it again: later releases must open these bytes.
FORMAT_1 = Path(__file__).parent / "data" / "scene-1.npz"


def small_scene():
    vertices = " ".join(map(str, (CUBE_VERTICES * (0.3, 0.4, 0.5)).ravel()))
    scene = scene_of(
        """<geom name="floor" type="plane" size="0 0 1"/><geom name="lid" type="box" size="9 9 0.1" pos="0 0 4"/>
        <geom name="hills" type="hfield" hfield="hills" pos="3 0 0"/>
        <geom name="crate" type="mesh" mesh="cube" pos="-3 0 0.5" group="2"/>
        <body name="tête"><freejoint/><geom name="ball" size="0.5"/><site name="chin" pos="0 1 0"/>
          <camera name="eye" pos="0 2 0" resolution="4 2" fovy="90"/></body>""",
        f'<asset><mesh name="cube" vertex="{vertices}"/>'
        '<hfield name="hills" nrow="2" ncol="3" size="1 1 1 1"/></asset>',
    )
    scene = scene.with_variables(num_envs=2, geoms=["ball", "crate"], heights=["hills"]).select(exclude_geoms="lid")
    scene.set_geom("ball", rows=[1], size=(0.25, 0, 0))
    scene.set_geom("crate", rows=[0], visible=False)
    scene.set_heights("hills", np.full((2, 3), 0.75))
    return scene


def heights_in(scene, kernel=CPU):
    origins = [(x, 0, 5) for x in (-6, -3, 0, 3)]
    return 5 - cast(kernel, scene, origins, DOWN, posed([(0, 0, 2)] * 2))["distance"]


def arrays_of(file):
    with np.load(file) as saved:
        return dict(saved)


@pytest.mark.parametrize("source", ["format 1", "new"])
def test_a_scene_comes_back_whole(kernel, source, tmp_path):
    file = FORMAT_1
    if source == "new":
        small_scene().save(file := tmp_path / "ma scène.SCENE")
    scene = Scene.load(str(file))
    close(heights_in(scene, kernel), [[0, 0, 2.5, 0.75], [0, 1, 2.25, 0.75]])
    assert (scene.body_names, scene.group.tolist()) == (("world", "tête"), [0, 0, 0, 2, 0])
    assert scene.geom_names == ("floor", "lid", "hills", "crate", "ball")
    assert Mount.from_site("chin").attachment(scene) == (1, (0, 1, 0), (1, 0, 0, 0))
    assert Mount.from_camera("eye").attachment(scene).pos == (0, 2, 0)
    assert Pinhole.from_camera(scene, "eye") == Pinhole.from_fov(width=4, height=2, vertical_deg=90)
    scene.set_geom("crate", visible=True)
    scene.set_heights("hills", np.ones((2, 3)))
    close(heights_in(scene, kernel)[0], [0, 1, 2.5, 1])


def test_a_loaded_scene_agrees_with_mujoco(tmp_path):
    model, (origins, directions) = menagerie(), rays_from_above()
    Scene.from_mujoco(model).save(tmp_path / "s.npz")
    data = data_at(model, scattered_qpos(model, 1)[0])
    hits = cast(CPU, Scene.load(tmp_path / "s.npz"), origins, directions, state_from([data]))
    distance, geom_id, _ = mj_rays(model, data, origins, directions)
    close(hits["distance"][0], distance, 1e-4)
    assert hits["geom_id"][0].tolist() == geom_id.tolist()


def test_sharing_spare_meshes_proxies_and_emptiness_are_kept(tmp_path):
    cube, spare = torchray.Mesh(CUBE_VERTICES, CUBE_FACES), torchray.Mesh(CUBE_VERTICES, CUBE_FACES[:1])
    Scene.from_arrays([cube, cube], meshes=[spare], proxy=True).save(file := tmp_path / "s.npz")
    scene = Scene.load(file)
    assert scene.surface[0] is scene.surface[1] is scene.meshes[1]
    assert scene.meshes[0].faces.tolist() == CUBE_FACES[:1].tolist()
    with pytest.raises(UnsupportedError, match="is a proxy"):
        torchray.RayCast(scene, max_distance=1)
    Scene.from_arrays([]).with_variables(num_envs=0).save(file)
    assert Scene.load(file).kind == ()


@pytest.mark.parametrize(("failure", "raised"), [(OSError, TorchrayError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure, raised):
    def fail(descriptor):
        raise failure

    (file := tmp_path / "s.npz").write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(raised):
        small_scene().save(file)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_bad_paths_name_the_cause(tmp_path):
    (tmp_path / "robot.xml").write_text("<mujoco/>")
    for use, name, message in [
        (small_scene().save, "", "is a folder"),
        (small_scene().save, "absent/s.npz", "cannot write .*No such file"),
        (Scene.load, "", "is a folder"),
        (Scene.load, "absent.npz", "does not exist"),
        (Scene.load, "robot.xml", "another format.*from_mujoco"),
    ]:
        with pytest.raises(TorchrayError, match=message):
            use(tmp_path / name)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


@pytest.mark.parametrize("read", [Scene.load, lambda file: list(torchray.Recorder.read(file.parent))])
def test_archives_are_never_unpickled_inflated_or_believed(tmp_path, read):
    file, sprung, header = tmp_path / "frame-0.npz", tmp_path / "sprung", io.BytesIO()
    np.savez(file, version=np.array([Trap(sprung)]))
    with pytest.raises(TorchrayError, match="only numbers"):
        read(file)
    assert not sprung.exists()
    np.savez_compressed(file, version=np.zeros(10**6))
    with pytest.raises(TorchrayError, match="compressed"):
        read(file)
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)})
    for claimed, message in [(0, "its bytes do not fill"), (8 * 2**40, "more bytes than it has")]:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("version.npy", header.getvalue())
            archive.infolist()[0].file_size += claimed
        with pytest.raises(TorchrayError, match=message):
            read(file)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("version", lambda _: 3, "format 3; upgrade"),
        ("faces", lambda faces: faces + 1, "vertex 8"),
        ("faces/shapes", lambda shapes: shapes * 2**40, "does not add up"),
        ("body", lambda body: body - 1, "body must be from 0 to 1"),
        ("body_parent", lambda parent: parent + 1, "parent before"),
        ("surface", lambda surface: surface[::-1], "which its surface is not"),
        ("pos", lambda pos: pos * np.nan, "geom 'floor' has .*nan"),
        ("size", lambda size: -size, "geom 'lid' .* not negative"),
        ("quat", lambda quat: quat[:, :3], r"quat must be float64 \[5, 4\]"),
        ("variables/geoms", lambda ids: ids + 1, "from 0 to 4"),
        ("variables/pos", lambda pos: pos[:, :1], r"pos must be float32 \[2, 2, 3\]"),
        ("variables/replaced", lambda ids: ids + 1, "new heights or vertices, and is not declared to"),
    ],
)
def test_inconsistent_files_name_the_cause(tmp_path, name, change, message):
    arrays = arrays_of(FORMAT_1)
    np.savez(tmp_path / "s.npz", **arrays | {name: change(arrays[name])})
    with pytest.raises(TorchrayError, match=rf"s\.npz: .*{message}"):
        Scene.load(tmp_path / "s.npz")


def spoiled_array(values, rng):
    odd = [np.nan, np.inf, -1, 0, 1e-40, 3e38] if values.dtype.kind == "f" else [-1, 0, 1, 2, 5, 127]
    changed = values.copy()
    changed.flat[rng.integers(values.size)] = rng.choice(odd)
    others = [values.T, values[None], values.ravel()[1:], values.astype(rng.choice(["i1", ">f8", "u8", "?", "c8"]))]
    return changed if rng.random() < 0.7 else others[rng.integers(len(others))]


def spoiled_json(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.integers(len(value))
        value = copy.copy(value)
        value[key] = spoiled_json(value[key], rng)
        return value
    odd = [None, True, -1, 0, 7, 10**400, 1e308, float("nan"), "", "mesh", "hfield", "box", [], [[1], 2], {}, {"a": 1}]
    return odd[rng.integers(len(odd))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first_format", [True, False])
@pytest.mark.slow
def test_a_spoiled_file_is_refused_or_can_be_cast(tmp_path, first_format):
    rng, file, outcomes = np.random.default_rng(0), tmp_path / "s.npz", []
    small_scene().save(file)
    whole = arrays_of(FORMAT_1 if first_format else file)
    header = json.loads(whole["header"].tobytes())
    for trial in range(400):
        name = "header" if trial % 3 == 0 else rng.choice([name for name in whole if whole[name].size])
        text = np.frombuffer(json.dumps(spoiled_json(header, rng)).encode(), np.uint8)
        with np.errstate(all="ignore"):
            np.savez(file, **whole | {name: text if trial % 3 == 0 else spoiled_array(whole[name], rng)})
        outcomes.append("refused")
        with suppress(TorchrayError):
            scene = Scene.load(file)
            assert np.isfinite(heights_in(scene)).all()
            outcomes[-1] = "cast"
            torchray.DepthCamera(scene, Mount.from_camera("eye"), Pinhole.from_camera(scene, "eye"), max_distance=1)
    assert min(outcomes.count("refused"), outcomes.count("cast")) > 50


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda scene: scene.meshes[0]._faces.fill(8), "vertices must be from 0 to 7"),
        (lambda scene: scene.surface[2]._heights.fill(np.nan), "heights must be finite"),
        (lambda scene: scene.description.body.fill(2), "body must be from 0 to 1"),
        (lambda scene: setattr(scene, "selection", np.ones(2, bool)), r"selected must be bool_? \[5\]"),
        (lambda scene: setattr(scene.variables, "fields", (3,)), "only a height field has heights"),
        (lambda scene: setattr(scene.variables, "deformed", (9,)), "must be from 0 to 4"),
    ],
)
def test_an_inconsistent_pickle_is_refused(spoil, message):
    spoil(scene := small_scene())
    with pytest.raises(TorchrayError, match=message):
        pickle.loads(pickle.dumps(scene))
