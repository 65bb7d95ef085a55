"""Scenarios that any backend must pass, with its simulator's own physics stepping.

Each is a small MJCF world whose ranges have a closed form. `check` raises AssertionError where one is missed.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchray import checks
from torchray.backends.base import Backend
from torchray.checks import Array
from torchray.contract import Support
from torchray.errors import TorchrayError
from torchray.patterns import Beams
from torchray.sensors.lidar import Lidar
from torchray.sensors.mount import Mount

__all__ = ["FURNISHED", "REFUSED", "SCENARIOS", "TIMESTEP", "WORLD", "Simulator", "check"]

TIMESTEP, GRAVITY = 0.002, 9.81
RADIUS, WALL, BLOCK_HALF, REACH = 0.1, 3.0, 0.25, 20.0
# The block comes first and is no cube, so that a wrong order of bodies or of axes shows.
WORLD = f"""<mujoco model="conformance">
  <option timestep="{TIMESTEP}" gravity="0 0 {-GRAVITY}"/>
  <worldbody>
    <geom name="floor" type="box" size="10 10 0.5" pos="0 0 -0.5"/>
    <geom name="wall" type="box" size="0.5 10 5" pos="{WALL + 0.5} 0 5"/>
    <body name="block" pos="-5 5 {BLOCK_HALF}">
      <freejoint name="block_joint"/>
      <geom name="block_geom" type="box" size="{BLOCK_HALF} 0.5 {BLOCK_HALF}" mass="1"/>
    </body>
    <body name="probe" pos="0 0 1">
      <freejoint name="probe_joint"/>
      <geom name="probe_geom" type="sphere" size="{RADIUS}" mass="1"/>
    </body>
  </worldbody>
</mujoco>"""
_CORNERS = " ".join(f"{x} {y} {z}" for x in (-0.2, 0.2) for y in (-0.3, 0.3) for z in (-0.4, 0.4))
# The same, with a welded body, a mesh geom, a spare mesh of twice the size, and a site.
FURNISHED = WORLD.replace(
    "<worldbody>",
    f"""<asset>
    <mesh name="small" vertex="{_CORNERS}"/>
    <mesh name="large" vertex="{_CORNERS}" scale="2 2 2"/>
  </asset>
  <worldbody>
    <geom name="rock" type="mesh" mesh="small" pos="2 -4 2"/>
    <body name="pillar" pos="2 4 2">
      <geom name="pillar_geom" type="box" size="0.1 0.5 1" pos="0.1 0 0"/>
    </body>""",
).replace('<freejoint name="probe_joint"/>', '<freejoint name="probe_joint"/><site name="eye" pos="0.25 0 0"/>')
REFUSED = "refused: "

TOLERANCES = {
    # Float32 poses and rays, over a few metres.
    "range": 1e-4,
    # Euler steps drift from the parabola by g * t * TIMESTEP / 2, which is 4 mm after the 0.4 s of the fall.
    "falling range": 5e-3,
    # Soft contacts let a resting body sink.
    "resting range": 5e-3,
    # Integrators differ in how they advance a rotation. One step turns the mount by 4e-3.
    "angle": 1e-3,
}
# The last beam is askew, so that a turn and its mirror image read differently.
FORWARD, DOWN, ASKEW = 0, 1, 2
BEAMS = Beams(azimuth=[[0.0, 0.0, 0.2]], elevation=[[0.0, -np.pi / 2, 0.1]])


class Simulator(ABC):
    """`num_envs` copies of `WORLD` in a real engine. What the engine lacks raises `NotImplementedError(reason)`.

    `__init__` sets `backend`. No method may refresh the engine's kinematics: that is the backend's job.
    """

    backend: Backend

    @abstractmethod
    def __init__(self, num_envs: int, *, origins: Array | None = None) -> None:
        """With `origins` [envs, 3], the engine holds each environment that far from the scene's own place.

        To run the scenarios that move a body, a mesh or a site, also take `world=WORLD`, the MJCF text to load.
        """

    @abstractmethod
    def step(self) -> None:
        """Advance every environment by `TIMESTEP`."""

    @abstractmethod
    def place(
        self, env: int, body: str, pos: Sequence[float], *, quat: Sequence[float] = (1, 0, 0, 0), spin: float = 0.0
    ) -> None:
        """Put a body at `pos` from its environment's origin, turned by the wxyz `quat`.

        It is at rest, but for `spin` radians a second about z. Only an upright body is given a spin.
        """

    @abstractmethod
    def height(self, env: int, body: str) -> float:
        """The z of a body above its environment's origin, from the engine's generalised coordinates."""

    @abstractmethod
    def resize(self, env: int, geom: str, size: Sequence[float]) -> None:
        """Change a box's half extents in one environment. Only "block_geom" is ever changed."""

    def move_body(self, env: int, body: str, pos: Sequence[float]) -> None:
        """Weld a static body at another place, in one environment."""
        raise NotImplementedError("the Simulator has no move_body")

    def swap_mesh(self, env: int, geom: str, mesh: str) -> None:
        """Make a geom show another mesh, in one environment."""
        raise NotImplementedError("the Simulator has no swap_mesh")

    def move_site(self, env: int, site: str, pos: Sequence[float]) -> None:
        """Put a site at another place in its body, in one environment."""
        raise NotImplementedError("the Simulator has no move_site")

    def copied(self) -> "Simulator":
        """A copy of the engine and its backend, as `copy.deepcopy(self)` gives where the engine can be copied."""
        raise NotImplementedError("the Simulator has no copied")


class _Trial:
    """A simulator, and a sensor on its probe that looks forward and down."""

    def __init__(self, simulator: Simulator, site: str | None = None) -> None:
        self.simulator, backend = simulator, simulator.backend
        approximate = [name for name, entry in backend.capabilities.items() if entry.support is Support.APPROXIMATE]
        self.sensor = Lidar(
            backend.scene.select(exclude_bodies=["probe"]),
            Mount("probe") if site is None else Mount.from_site(site),
            BEAMS,
            max_distance=REACH,
            allow_approximate=approximate,
        ).to(backend.device)

    def ranges(self, ray: int) -> Array:
        ranges: Array = self.sensor(self.simulator.backend.poses(self.sensor))["range"][:, 0, ray].cpu().numpy()
        return ranges

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.simulator.step()


def _about(axis: int, angle: float) -> list[float]:
    return [np.cos(angle / 2), *np.sin(angle / 2) * np.eye(3)[axis]]


def _expect(what: str, actual: Any, expected: Any, quantity: str = "range") -> None:
    if not np.allclose(actual, expected, rtol=0, atol=TOLERANCES[quantity]):
        raise AssertionError(f"{what}: read {actual}, expected {expected} within {TOLERANCES[quantity]:g}")


def _fall(make: Callable[..., Simulator]) -> None:
    """A falling body's range follows ½gt², and settles at contact."""
    trial = _Trial(make(1))
    trial.simulator.place(0, "probe", (0, 0, 1))
    for steps in range(50, 201, 50):
        trial.steps(50)
        drop = GRAVITY * (steps * TIMESTEP) ** 2 / 2
        _expect(f"after {steps} steps of falling", trial.ranges(DOWN), 1 - drop, "falling range")
    trial.steps(400)
    _expect("at rest on the floor", trial.ranges(DOWN), RADIUS, "resting range")


def _sweep(make: Callable[..., Simulator]) -> None:
    """A turning mount sweeps a known wall."""
    trial, start, spin = _Trial(make(1)), 0.3, 2.0
    trial.simulator.place(0, "probe", (0, 0, 5), quat=_about(2, start), spin=spin)
    for steps in range(30, 151, 30):
        trial.steps(30)
        yaw = np.arccos(np.minimum(WALL / trial.ranges(FORWARD), 1))
        _expect(f"the angle to the wall after {steps} steps", yaw, start + spin * steps * TIMESTEP, "angle")


def _tilt(make: Callable[..., Simulator]) -> None:
    """A roll, a pitch and a yaw each have their own sense."""
    trial, angle = _Trial(make(3)), 0.5
    for axis in range(3):
        trial.simulator.place(axis, "probe", (0, 0, 5), quat=_about(axis, angle))
    trial.steps(1)
    (x, y, z), cos, sin = BEAMS.directions[0, 0, ASKEW], np.cos(angle), np.sin(angle)
    _expect("the wall", trial.ranges(ASKEW), WALL / np.array([x, x * cos + z * sin, x * cos - y * sin]))
    # A roll moves no beam toward the wall, but lowers one on the left toward the floor.
    trial.simulator.place(0, "probe", (0, 0, 0.25), quat=_about(0, -np.pi / 2))
    _expect("the floor", trial.ranges(ASKEW)[0], 0.25 / y)


def _reset(make: Callable[..., Simulator]) -> None:
    """A reset shows at once."""
    trial = _Trial(make(2))
    trial.steps(20)
    before = trial.ranges(DOWN)
    trial.simulator.place(1, "probe", (1, 0, 2))
    _expect("the heights, after resetting environment 1", trial.ranges(DOWN), [before[0], 2])
    _expect("the wall, after resetting environment 1", trial.ranges(FORWARD), [WALL, WALL - 1])


def _independence(make: Callable[..., Simulator]) -> None:
    """Environments are independent."""
    trial = _Trial(make(3))
    for env in range(3):
        trial.simulator.place(env, "probe", (-env, 0, 2))
    trial.simulator.place(0, "block", (1.5, 0, 2))
    trial.simulator.place(2, "block", (1.5, 0, 2), quat=_about(2, np.pi / 2))
    trial.steps(20)
    _expect("a block, the wall, and a turned block", trial.ranges(FORWARD), [1.5 - BLOCK_HALF, WALL + 1, 3.0])


def _origins(make: Callable[..., Simulator]) -> None:
    """Environment origins are honoured."""
    trial = _Trial(make(3, origins=np.array([[0.0, 0, 0], [32, 0, 0], [-32, 32, 0]])))
    for env in range(3):
        trial.simulator.place(env, "probe", (-env, 0, 2))
    trial.steps(20)
    _expect("the wall", trial.ranges(FORWARD), [WALL, WALL + 1, WALL + 2])


def _freshness(make: Callable[..., Simulator]) -> None:
    """The reading is of this step, not the last."""
    trial = _Trial(make(1))
    trial.simulator.place(0, "probe", (0, 0, 5))
    trial.steps(100)
    for _ in range(3):
        trial.steps(1)
        _expect("while falling 4 mm a step", trial.ranges(DOWN), trial.simulator.height(0, "probe"))


def _size(make: Callable[..., Simulator]) -> None:
    """A randomised size changes the range."""
    trial = _Trial(make(3))
    for env in range(3):
        trial.simulator.place(env, "probe", (0, 0, 2))
        trial.simulator.place(env, "block", (1.5, 0, 2))
    trial.simulator.resize(1, "block_geom", (0.6, 0.5, BLOCK_HALF))
    trial.simulator.resize(2, "block_geom", (0.1, 0.5, BLOCK_HALF))
    trial.steps(20)
    _expect("blocks of three sizes", trial.ranges(FORWARD), [1.5 - BLOCK_HALF, 0.9, 1.4])


def _ownership(make: Callable[..., Simulator]) -> None:
    """A state that is kept does not change."""
    trial, heights, states = _Trial(make(1)), [1, 2, 3], []
    for height in heights:
        trial.simulator.place(0, "probe", (0, 0, height))
        states.append(trial.simulator.backend.poses(trial.sensor))
    trial.simulator.place(0, "probe", (0, 0, 4), quat=_about(0, 1.0))
    trial.steps(2)
    trial.ranges(DOWN)
    _expect("three kept states", [trial.sensor(state)["range"][0, 0, DOWN].item() for state in states], heights)


def _furnished(make: Callable[..., Simulator], y: float) -> Simulator:
    """Three environments, whose probes look along x from (0, y, 2)."""
    if "world" not in inspect.signature(make).parameters:
        raise NotImplementedError("the Simulator takes no world")
    simulator = make(3, world=FURNISHED)
    for env in range(3):
        simulator.place(env, "probe", (0, y, 2))
    return simulator


def _moved_static_body(make: Callable[..., Simulator]) -> None:
    """A welded body that is moved in one environment is seen there."""
    trial = _Trial(_furnished(make, 4))
    _expect("a pillar", trial.ranges(FORWARD), 2)
    trial.simulator.move_body(1, "pillar", (1, 4, 2))
    _expect("a pillar, moved in environment 1", trial.ranges(FORWARD), [2, 1, 2])


def _swapped_mesh(make: Callable[..., Simulator]) -> None:
    """A geom that is given another mesh in one environment shows it there."""
    trial = _Trial(_furnished(make, -4))
    _expect("a rock", trial.ranges(FORWARD), 1.8)
    trial.simulator.swap_mesh(1, "rock", "large")
    _expect("a rock, swapped in environment 1", trial.ranges(FORWARD), [1.8, 1.6, 1.8])


def _moved_mount(make: Callable[..., Simulator]) -> None:
    """A sensor goes with the site that it is mounted on."""
    simulator = _furnished(make, 0)
    # First, so that an engine without sites can say so.
    simulator.move_site(0, "eye", (0.25, 0, 0))
    trial = _Trial(simulator, "eye")
    _expect("the wall, from a site", trial.ranges(FORWARD), WALL - 0.25)
    simulator.move_site(1, "eye", (1, 0, 0))
    _expect("the wall, from a site moved in environment 1", trial.ranges(FORWARD), WALL - np.array([0.25, 1, 0.25]))


def _copied_simulator(make: Callable[..., Simulator]) -> None:
    """A copy's backend follows the copy, and the original's the original."""
    first = _Trial(make(1))
    first.simulator.place(0, "probe", (0, 0, 1))
    _expect("the height", first.ranges(DOWN), 1)
    second = _Trial(first.simulator.copied())
    second.simulator.place(0, "probe", (0, 0, 5))
    _expect("the heights of the original and the copy", np.r_[first.ranges(DOWN), second.ranges(DOWN)], [1, 5])


_ALWAYS = (_fall, _sweep, _tilt, _reset, _independence, _origins, _freshness, _size, _ownership)
# A backend may refuse these changes, with an error that holds this word.
_REFUSABLE = {_moved_static_body: "pillar", _swapped_mesh: "rock", _moved_mount: "eye", _copied_simulator: "cop"}
_RUNS = {run.__name__[1:].replace("_", " "): run for run in (*_ALWAYS, *_REFUSABLE)}
SCENARIOS = {name: run.__doc__ for name, run in _RUNS.items()}


def check(simulator: Callable[..., Simulator], scenario: str) -> str | None:
    """Run one of `SCENARIOS` on a `Simulator` class. Returns None if it passes, or why the engine cannot run it.

    Where the backend refuses a change by name, that is `REFUSED` followed by its error.
    """
    run = _RUNS[checks.choice("scenario", scenario, SCENARIOS)]
    try:
        run(simulator)
    except NotImplementedError as reason:
        return str(reason)
    except TorchrayError as error:
        if run not in _REFUSABLE or _REFUSABLE[run] not in str(error):
            raise
        return f"{REFUSED}{error}"
    return None
