"""One MJCF world for every engine: all shapes, turned and offset, on welded, jointed and free bodies."""

import mujoco
import numpy as np

from tests.helpers import cast, close, mj_rays

# An L-shaped prism, so that a hull in place of the triangles shows.
_OUTLINE = [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]
ELL_VERTICES = np.array([(x, y, z) for z in (0, 1) for x, y in _OUTLINE], float)
_CAP = np.array([[3, 4, 5], [3, 5, 0], [3, 0, 1], [3, 1, 2]])
_SIDES = [[[i, (i + 1) % 6, (i + 1) % 6 + 6], [i, (i + 1) % 6 + 6, i + 6]] for i in range(6)]
ELL_FACES = np.concatenate([_CAP[:, ::-1], _CAP + 6, *_SIDES])

XML = """<mujoco model="zoo"><compiler angle="radian"/>
  <asset><mesh name="ell" file="ell.obj" scale="0.3 0.4 0.5"/>{assets}</asset>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" pos="0 0 -1.5" euler="0.05 0.1 0"/>
    <geom name="rock" type="ellipsoid" size="0.3 0.5 0.2" pos="-1.5 1 0" euler="0.4 0.2 1"/>{world}
    <body name="stand" pos="0.2 -0.1 -0.5" euler="0.1 0.2 0.7">
      <geom name="post" type="cylinder" size="0.3 0.4" pos="0 0.1 0"/>
      <body name="shelf" pos="-1 -1 0" euler="0.3 0 0.5">
        <geom name="fixed_ell" type="mesh" mesh="ell" pos="0.1 0 0" euler="0 0.4 0"/>
      </body>
      <body name="arm" pos="0 0 0.7" euler="0 0.3 0">
        <joint name="shoulder" axis="0 1 0" pos="0.1 0 0"/>
        <geom name="limb" type="capsule" size="0.2" fromto="0 0 0.1 0.7 0.1 0.3"/>
        <body name="hand" pos="1 0 0.3" euler="0.5 0 0">
          <joint name="reach" type="slide" axis="1 0 0"/>
          <geom name="palm" type="box" size="0.2 0.3 0.4" pos="0.1 0 0" euler="0.2 0.3 0.4"/>
          <body name="tip" pos="0 0.6 0"><geom name="ball" size="0.3" pos="0 0 0.1"/></body>
        </body>
      </body>
    </body>
    <body name="crate" pos="0 1.5 1"><freejoint name="free"/>
      <geom name="loose_ell" type="mesh" mesh="ell" pos="0 0.1 0" euler="1 0 0.3"/>{crate}
    </body>
  </worldbody>
</mujoco>"""


def obj_text(vertices, faces):
    lines = [f"v {x} {y} {z}" for x, y, z in vertices] + ["f " + " ".join(str(i + 1) for i in face) for face in faces]
    return "\n".join(lines) + "\n"


def write(folder, assets="", world="", crate=""):
    (folder / "ell.obj").write_text(obj_text(ELL_VERTICES, ELL_FACES))
    (folder / "zoo.xml").write_text(XML.format(assets=assets, world=world, crate=crate))
    return str(folder / "zoo.xml")


def postures(model, envs):
    """An MjData for each environment, each in another posture."""
    datas, random = [mujoco.MjData(model) for _ in range(envs)], np.random.default_rng(0)
    for data in datas:
        data.qpos += random.normal(0, 0.4, model.nq)
        mujoco.mj_normalizeQuat(model, data.qpos)
        mujoco.mj_kinematics(model, data)
    return datas


def rays(count=3000):
    """From a dome around the world, at points inside it."""
    random = np.random.default_rng(1)
    origins = random.normal(size=(count, 3))
    origins[:, 2] = np.abs(origins[:, 2])
    origins *= 5 / np.linalg.norm(origins, axis=1, keepdims=True)
    return origins, random.uniform((-2, -2, -1), (2, 2, 1.5), (count, 3)) - origins


class OnCpu:
    name, device = "auto", "cpu"


def seen(scene, state, origins, directions, **options):
    return cast(OnCpu, scene, origins, directions, state, max_distance=20, **options)


def agrees_with_mujoco(scene, state, model, datas, *, groups=None):
    """Compares every ray, and returns the names of the geoms that were hit."""
    origins, directions = rays()
    hits, names = seen(scene, state, origins, directions), set()
    for env, data in enumerate(datas):
        distance, geom_id, normal = mj_rays(model, data, origins, directions, max_distance=20, groups=groups)
        expected = [model.geom(i).name if i >= 0 else None for i in geom_id]
        assert [scene.geom_names[i] if i >= 0 else None for i in hits["geom_id"][env]] == expected
        owners = [model.body(model.geom_bodyid[i]).name for i in geom_id[geom_id >= 0]]
        assert [scene.body_names[i] for i in hits["body_id"][env][geom_id >= 0]] == owners
        close(hits["distance"][env], distance, 2e-4)
        close(hits["normal"][env], normal, 2e-3)
        names |= set(expected)
    return names - {None}
