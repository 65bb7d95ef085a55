"""A user's model, posed, and with a room around it if it is a robot alone."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from tensordict import TensorDict

from torchray import checks
from torchray.commands.demo.files import SCENE_PREFIX, Sources
from torchray.commands.demo.world import GEOM, add_geom, drawn_groups, lowest_point, robot_spec, state_of, uncastable
from torchray.commands.view.recipe import Call
from torchray.errors import TorchrayError
from torchray.scene import Scene
from torchray.scene.model_files import is_urdf
from torchray.scene.mujoco_model import compile_model
from torchray.scene.selection import by_mesh, matching

ROOM = "torchray_room"
IN_SIMULATION = "this file alone; in a simulation, use backend.scene and call sensor(backend.poses())"
# For a robot within a metre of its centre; a larger one gets a larger room.
HALF_WIDTH, WALL_HEIGHT = 3.0, 2.5


class Setting(NamedTuple):
    model: Any
    data: Any
    scene: Scene
    context: Scene  # what is drawn: the chosen groups, with nothing excluded
    state: TensorDict
    selection: Call
    preamble: str  # the Python that loads the scene, less the room
    notes: list[str]


def load(options: Namespace) -> Setting:
    sources = Sources.of(vars(options))
    spec = robot_spec(sources)
    model = compile_model(spec)
    scene, data = Scene.from_mujoco(model), _posed(model, options.keyframe)
    if options.body is options.site is options.camera is None:
        names = ", ".join(repr(name) for name in scene.body_names if name)
        raise TorchrayError(f"say where the sensor is, with --body, --site or --camera; the bodies are {names:.2000}")
    groups, notes = tuple(options.groups or drawn_groups(scene)), []
    left_out = [scene.geom_names[geom] or geom for geom in uncastable(scene.select(groups=groups))]
    if left_out:
        notes.append(f"Left out {len(left_out)} SDF geoms or flexes, which torchray cannot cast.")
    given = [*map(_name_or_id, options.exclude_geoms or ())]
    # An id would name another geom once the user adds one, or loads the file another way.
    numbered = matching("geom", [geom for geom in given if isinstance(geom, int)], scene.geom_names)
    meshes, geoms = by_mesh(scene.description, numbered, scene.select(groups=groups).selection)
    excluded = {
        "exclude_bodies": options.exclude_bodies,
        "exclude_subtrees": options.exclude_subtrees,
        "exclude_geoms": [*(geom for geom in given if isinstance(geom, str)), *geoms, *left_out] or None,
        "exclude_meshes": [*(options.exclude_meshes or ()), *meshes] or None,
    }
    selection = Call("scene.select", groups=groups, **excluded)
    # Names are checked against the user's own model.
    selection({"scene": scene})
    if _is_robot_alone(model) if options.room is None else options.room:
        _add_room(spec, model, data, groups[0])
        notes.append("Put the robot in a room, to give it something to see; --no-room leaves that out.")
        model = compile_model(spec)
        scene, data = Scene.from_mujoco(model), _posed(model, options.keyframe)
    context = scene.select(groups=groups, exclude_geoms=left_out)
    return Setting(model, data, scene, context, state_of([data]), selection, _preamble(sources), notes)


def _name_or_id(geom: str) -> str | int:
    return int(geom) if geom.isdecimal() else geom


def _preamble(sources: Sources) -> str:
    file, imports = sources.model, "import torchray"
    if file is None:
        imports += "\nfrom torchray.commands.demo.robot import quadruped"
        lines = ["scene = torchray.Scene.from_mujoco(quadruped())"]
    elif sources.is_for_mujoco:
        options = {"floating_base": True, "folders": sources.folders} if is_urdf(file) else {}
        loader = Call("torchray.Scene.from_mujoco", str(file), **options)
        lines = [f"scene = {loader!r}  # {IN_SIMULATION}"]
    else:
        lines = [f"scene = {_from_file(sources, file)}"]
    if sources.scene is not None:
        lines.append(f"scene = scene.with_scene({_from_file(sources, sources.scene)}, prefix={SCENE_PREFIX!r})")
    return "\n".join([imports, "", *lines])


def _from_file(sources: Sources, file: Path) -> str:
    static = file is sources.scene or None
    source = repr(Call("torchray.Scene.from_file", str(file), **sources.options(file), static=static))
    left_out = sources.left_out.get(file)
    return f"{source}.select(exclude_geoms={left_out!r})" if left_out else source


def _posed(model: Any, keyframe: str | None) -> Any:
    data = mujoco.MjData(model)
    if keyframe is not None:
        names = [model.key(index).name for index in range(model.nkey)]
        if not names:
            raise TorchrayError("the model has no keyframes; leave out --keyframe")
        if keyframe not in names and not keyframe.isdecimal():
            raise checks.unknown_name("keyframe", keyframe, names)
        index = names.index(keyframe) if keyframe in names else int(keyframe)
        mujoco.mj_resetDataKeyframe(model, data, checks.whole("the keyframe", index, most=model.nkey - 1))
    mujoco.mj_kinematics(model, data)
    return data


def _is_robot_alone(model: Any) -> bool:
    """Whether there is no ground, and every geom belongs to a tree of bodies that can move."""
    moving = model.body_rootid[(model.body_jntnum > 0) | (model.body_mocapid >= 0)]
    is_ground = np.isin(model.geom_type, (GEOM.mjGEOM_PLANE.value, GEOM.mjGEOM_HFIELD.value))
    return bool(not is_ground.any() and np.isin(model.body_rootid[model.geom_bodyid], moving).all())


def _add_room(spec: Any, model: Any, data: Any, group: int) -> None:
    """On a last body, so that the model's ids stay. Walls are planes, which a picture sees through from outside."""
    places = np.r_[data.xpos[1:], data.geom_xpos[model.geom_bodyid > 0]] if model.nbody > 1 else data.xpos
    centre = (places.min(0) + places.max(0)) / 2
    scale = max(float(np.abs(places - centre).max()), 1.0)
    room = spec.worldbody.add_body(name=ROOM, pos=[*centre[:2], min(lowest_point(model, data), 0)])

    def add(name: str, kind: Any, size: Any, pos: Any, quat: Any = (1, 0, 0, 0)) -> None:
        size, pos = scale * np.array(size), scale * np.array(pos)
        add_geom(room, name=f"{ROOM}_{name}", type=kind, size=size, pos=pos, quat=quat, group=group)

    add("floor", GEOM.mjGEOM_PLANE, (HALF_WIDTH, HALF_WIDTH, 1), (0, 0, 0))
    for name, x, y in (("front", 1, 0), ("left", 0, 1), ("back", -1, 0), ("right", 0, -1)):
        size = (WALL_HEIGHT / 2, HALF_WIDTH, 1) if x else (HALF_WIDTH, WALL_HEIGHT / 2, 1)
        add(name, GEOM.mjGEOM_PLANE, size, (HALF_WIDTH * x, HALF_WIDTH * y, WALL_HEIGHT / 2), (1, y, -x, 0))
    # Nothing is symmetric, so that a mirrored or turned sensor shows.
    for step in range(4):
        top = 0.1 * (step + 1)
        add(f"step_{step}", GEOM.mjGEOM_BOX, (0.15, 0.5, top / 2), (0.8 + 0.3 * step, 0.3, top / 2))
    add("ball", GEOM.mjGEOM_SPHERE, (0.25, 0, 0), (1.3, -0.8, 0.25))
    add("pillar", GEOM.mjGEOM_CYLINDER, (0.15, 0.8, 0), (1.2, 1.7, 0.8))
    add("crate", GEOM.mjGEOM_BOX, (0.3, 0.3, 0.3), (-1.5, -1.3, 0.3))
