"""A pipeline as data."""

import json

import numpy as np
import pytest
import torch
import yaml
from hydra.utils import instantiate
from omegaconf import OmegaConf
from scipy.spatial.transform import Rotation

import torchray
from tests.helpers import FLOOR, close, free_body, moving, run, scene_of, wall
from tests.test_readings import Plain, Smooth
from torchray import DepthCamera, Lidar, Mount, Pinhole, Pipeline, TorchrayError, nn, patterns

ROBOT = free_body("carrier", '<geom name="hull" size="0.1" pos="0.5 0 0"/><site name="eye" pos="0 0 0.1"/>')
SCENE = scene_of(ROBOT + FLOOR + wall(2) + wall(1, "glass") + '<geom size="0.3" pos="0.8 0.3 1" group="3"/>')
SEEN = SCENE.select(groups=[0], exclude_bodies=["carrier"], exclude_geoms=["glass"])
LENS = Pinhole(width=8, height=6, fx=7, fy=7, cx=4, cy=3, radial_tangential=(-0.1, 0, 0, 0))


def pipelines():
    errors = torchray.Randomization(pos=(0.01, 0, 0.02), focal_length=0.02)
    camera = DepthCamera(
        SEEN,
        Mount.from_site("eye", rpy_deg=(0, 20, 0)),
        LENS,
        max_distance=3,
        fill=float("inf"),
        num_envs=2,
        period=50 / 30,
        phase=np.array([0, 1]),
        randomize=errors,
    )
    lidar = Lidar(
        SCENE.select(geoms=["glass"]), Mount(1, pos=torch.zeros(2, 3)), patterns.vlp16(columns=9), max_distance=9
    )
    layers = torch.nn.Sequential(torch.nn.AvgPool2d(2), torch.nn.Flatten(), torch.nn.LeakyReLU(0.3))
    return [
        Pipeline(camera, nn.Branch(actor=[nn.d435(), nn.Latency(steps=(1, 2)), nn.History(2)], critic=[]), num_envs=2),
        Pipeline(
            lidar, nn.Dropout(0.1, band=(0, float("inf"))), Smooth(0.25), layers, num_envs=2, keys={"range": ("a", "b")}
        ),
    ]


def outputs(pipeline):
    torch.manual_seed(0)
    return torch.stack([run(pipeline, moving(2)) for _ in range(4)])


@pytest.mark.parametrize("index", range(2))
@pytest.mark.parametrize(
    "load",
    [
        lambda config: torchray.from_config(json.loads(json.dumps(config, allow_nan=False)), SCENE),
        lambda config: torchray.from_config(yaml.safe_load(yaml.safe_dump(config)), SCENE),
        lambda config: torchray.from_config(OmegaConf.create(config), SCENE),
        lambda config: instantiate(OmegaConf.create(config), scene=SCENE),
    ],
    ids=["json", "yaml", "omegaconf", "hydra"],
)
def test_a_config_builds_the_same_pipeline(index, load):
    pipeline = pipelines()[index]
    again = load(pipeline.config())
    assert again.config() == pipeline.config()
    assert (outputs(again) == outputs(pipeline)).all()


def test_a_config_holds_for_another_terrain_and_number_of_environments():
    config = pipelines()[0].config()
    del config["sensor"]["phase"]
    other = scene_of(ROBOT + wall(1.5, "cliff") + wall(1, "glass") + wall(0.7, "fog").replace("/>", ' group="3"/>'))
    again = torchray.from_config(config, other, num_envs=5)
    assert again.sensor.world.scene.selected.tolist() == [name == "cliff" for name in other.geom_names]
    assert len(run(again, moving(5))) == 5


def test_a_learned_layer_comes_back_with_its_checkpoint():
    pipeline = Pipeline(pipelines()[1].settings["sensor"], torch.nn.Linear(9, 2, bias=False), num_envs=2)
    again = torchray.from_config(pipeline.config(), SCENE)
    again.load_state_dict(pipeline.state_dict())
    assert (outputs(again) == outputs(pipeline)).all()


def test_hydra_builds_every_part_by_its_own_name():
    config = OmegaConf.create("""
    _target_: torchray.Pipeline
    num_envs: 2
    keys: {depth: [front, depth]}
    sensor:
      _target_: torchray.DepthCamera
      mount: {_target_: torchray.Mount, body: carrier, pos: [0, 0, 0.1], rpy_deg: [0, 20, 0]}
      lens: {_target_: torchray.Pinhole.from_fov, width: 8, height: 6, horizontal_deg: 80}
      randomize: {_target_: torchray.Randomization, pos: [0.01, 0.01, 0]}
      outputs: [depth, geom_id]
      max_distance: 3
      num_envs: 2
      period: 2
      phase: [0, 1]
    stages:
      - {_target_: torchray.nn.Dropout, probability: 0.1, band: [0, 2]}
      - {_target_: torchray.nn.Patches, count: 1, height: [1, 2], width: 2}
      - _target_: torchray.nn.Branch
        actor:
          - {_target_: torchray.nn.Normalize, low: 0, high: 3, to: [-1, 1]}
          - {_target_: torchray.nn.History, frames: 2, delay: [0, 1]}
        critic: []
    """)
    pipeline = instantiate(config, sensor={"scene": SEEN})
    assert run(pipeline, moving(2))["actor", "front", "depth"].shape == (2, 2, 6, 8)
    assert (
        outputs(torchray.from_config(json.loads(json.dumps(pipeline.config())), SCENE)).keys()
        == outputs(pipeline).keys()
    )


def test_hydras_lists_are_accepted_wherever_lists_are():
    given = OmegaConf.create({"size": [1, 0.5], "angles": [5, -5], "names": ["glass"], "radii": [0.1], "two": [2, 3]})
    assert patterns.grid(size=given.size, resolution=0.5).shape == (6, 2)
    assert patterns.rings(given.radii, points=3).shape == (4, 2)
    assert patterns.Beams(given.size, given.radii).shape == (1, 1, 2)
    beams = patterns.spinning(elevations_deg=given.angles, columns=6)
    lidar = Lidar(
        SCENE.select(geoms=given.names), Mount(1), beams, max_distance=9, outputs=["sectors"], sectors=given.two
    )
    assert torchray.Arena({"a": lidar, "b": given.two}, num_envs=1).tensor.shape == (1, 12)


def test_a_config_may_name_presets():
    config = {
        "num_envs": 1,
        "stages": [{"type": "d435"}],
        "sensor": {
            "type": "Lidar",
            "max_distance": 9,
            "mount": {"type": "Mount.from_site", "name": "eye"},
            "beams": {"type": "vlp16", "columns": 4},
        },
    }
    assert torchray.from_config(config, SEEN).shape == (16, 4)


def test_rpy_is_about_the_fixed_axes():
    expected = Rotation.from_euler("xyz", (10, 40, -70), degrees=True).as_quat(scalar_first=True)
    close(Mount(1, rpy_deg=(10, 40, -70)).quat, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format 2"),
        ({"stages": [{"type": "Histroy"}]}, "nearest are 'History'"),
        ({"stages": [{"type": "History", "frame": 2}]}, "History cannot be built.*frame"),
        ({"stages": [{"type": "pathlib:Path"}]}, "is no torch.nn.Module"),
        ({"stages": [{"type": "nowhere:Stage"}]}, "cannot be imported"),
    ],
)
def test_bad_configs_name_the_cause(change, message):
    with pytest.raises(TorchrayError, match=message):
        torchray.from_config(pipelines()[0].config() | change, SCENE)


def test_what_a_config_cannot_hold_is_refused():
    with pytest.raises(torchray.UnsupportedError, match="Plain's function is a function"):
        Pipeline(pipelines()[1].settings["sensor"], Plain(lambda x: x), num_envs=2).config()


class Scaled(nn.Stage):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def step(self, reading, tick):
        return reading.replace(value=reading.value * self.factors[0])


def test_specs_see_into_hydras_lists_and_into_modules():
    def pipeline(factors, inner):
        return Pipeline(pipelines()[1].settings["sensor"], Scaled(factors), torch.nn.Sequential(inner), num_envs=2)

    saved = pipeline(OmegaConf.create([5, 2]), torch.nn.ReLU())
    pipeline([5, 2], torch.nn.ReLU()).load_state_dict(saved.state_dict())
    assert saved.config()["stages"][0]["factors"] == [5, 2]
    for other, message in ((pipeline([1, 2], torch.nn.ReLU()), "factors"), (pipeline([5, 2], torch.nn.Tanh()), "Tanh")):
        with pytest.raises(TorchrayError, match=message):
            other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    "beams", [patterns.mid360(frames=2), patterns.Beams([0.0, 0.1, 0.2], [[0.0], [0.3]], firing=[[0] * 3] * 2)]
)
def test_a_patterns_config_is_short(beams):
    pipeline = Pipeline(Lidar(SEEN, Mount(1), beams, max_distance=9, num_envs=2), num_envs=2)
    config = pipeline.config() | {"stages": [{"type": "torch.nn:Identity"}, {"type": "torch.nn.Identity"}]}
    assert len(json.dumps(config)) < 700
    assert (outputs(torchray.from_config(config, SCENE)) == outputs(pipeline)).all()
