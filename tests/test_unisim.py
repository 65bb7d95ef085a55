"""The UniSim ray caster, against UniSim's own check and against mj_ray."""

import copy
import importlib
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch

from tests import changes
from tests.helpers import close, floats, mj_rays, model_of
from torchray import TorchrayError

ENVS, RAYS, REACH = 3, 300, 6.0
ASSETS = """<asset>
  <mesh name="wedge" vertex="0 0 0  1 0 0  0 1 0  0 0 1"/>
  <mesh name="spike" vertex="0 0 0  .5 0 0  0 .5 0  0 0 2"/>
  <hfield name="hill" nrow="3" ncol="3" size="1 1 0.6 0.1" elevation="0 .2 .1  .3 1 .4  .1 .5 .2"/>
</asset>"""
WORLD = """
<geom name="floor" type="plane" size="0 0 1"/>
<geom name="hill" type="hfield" hfield="hill" pos="-2 0 0.3"/>
<geom name="spike" type="mesh" mesh="spike" pos="0 2 0.1"/>
<body name="base" pos="0 0 1"><freejoint/>
  <geom name="crate" type="box" size=".4 .3 .2" group="1"/>
  <geom name="wedge" type="mesh" mesh="wedge" pos="0 -1.5 0"/>
  <body name="arm" pos="1 0 0"><joint type="ball"/>
    <geom name="rod" type="capsule" size=".2 .3" group="1"/>
    <geom name="drum" type="cylinder" size=".3 .2" pos="0 1 0"/>
  </body>
</body>
<body name="egg" pos="0 1 2"><freejoint/>
  <geom name="egg" type="ellipsoid" size=".5 .3 .2"/><geom name="ball" size=".3" pos="1 0 0"/>
</body>"""


@pytest.fixture
def query():
    return pytest.importorskip("unisim.ray_query", reason="unisim-core is not installed")


@pytest.fixture
def create(query):
    return importlib.import_module("torchray.integrations.unisim").create_ray_caster


def collision_of(model):
    """UniSim's description. It takes the wrong faces from a model with several meshes, so those are added here."""
    from unisim.backend.ray_scene import ray_collision_from_mujoco_model
    from unisim.ray_query import RayMeshDescription

    boxed = copy.copy(model)
    boxed.geom_type[model.geom_type == mujoco.mjtGeom.mjGEOM_MESH] = mujoco.mjtGeom.mjGEOM_BOX
    collision = ray_collision_from_mujoco_model(boxed)
    kinds, meshes, ids = list(collision.scene.geom_types), list(collision.meshes), collision.geom_mesh_ids.copy()
    for name in ("wedge", "spike"):
        mesh, geom = model.mesh(name), model.geom(name).id
        points = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
        faces = model.mesh_face[mesh.faceadr[0] :][: mesh.facenum[0]]
        kinds[geom], ids[geom] = "mesh", len(meshes)
        meshes.append(RayMeshDescription(name, points, faces.ravel()))
    return replace(collision, scene=replace(collision.scene, geom_types=kinds), meshes=meshes, geom_mesh_ids=ids)


class Trial:
    """Environments in random poses, rays aimed among them, and a caster that has the scene."""

    def __init__(self, create, **options):
        self.rng, self.models = np.random.default_rng(0), [model_of(WORLD, ASSETS) for _ in range(ENVS)]
        self.datas = [mujoco.MjData(model) for model in self.models]
        self.collision = collision_of(self.models[0])
        self.names = self.collision.scene.body_names
        self.caster = create(ENVS, RAYS, collision=self.collision, **options)
        self.caster.materialize(self.collision.scene)
        self.origins = self.rng.uniform((-3, -3, 1), (3, 3, 3), (ENVS, RAYS, 3))
        directions = self.rng.uniform((-2.5, -1.5, 0), (1.5, 2, 2), (ENVS, RAYS, 3)) - self.origins
        self.directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True)

    def move(self, envs=range(ENVS)):
        for env in envs:
            model, data = self.models[env], self.datas[env]
            data.qpos[:] = model.qpos0 + 0.2 * self.rng.normal(size=model.nq)
            mujoco.mj_forward(model, data)
        return np.array([data.xpos for data in self.datas]), np.array([data.xquat for data in self.datas])

    def expect(self, result, envs=range(ENVS), **options):
        """Returns the geoms that were hit."""
        got = {
            name: np.asarray(torch.as_tensor(value).cpu()) for name, value in vars(result).items() if value is not None
        }
        assert len(got["distance"]) == len(envs)
        seen = set()
        for row, env in enumerate(envs):
            model, rays = self.models[env], (self.origins[env], self.directions[env])
            distance, geom, normal = mj_rays(model, self.datas[env], *rays, max_distance=REACH, **options)
            expected = {
                "distance": distance,
                "hit": geom >= 0,
                "hit_point": rays[0] + distance[:, None] * rays[1],
                "normal": normal,
                "geom_id": geom,
                "body_id": np.where(geom < 0, -1, model.geom_bodyid[geom]),
            }
            for name, values in got.items():
                close(values[row].astype(float), expected[name], 1e-3 if name == "normal" else 1e-4)
            seen.update(geom.tolist())
        return seen


def test_unisim_accepts_the_caster(create, device):
    from unisim.conformance import assert_ray_caster_conformance

    caster = create(3, 5, device=device)
    assert all(flag for flag in vars(caster.get_ray_capabilities()).values())
    tensor_traces, trace_tensor = [], caster.trace_tensor
    caster.trace_tensor = lambda *rays, **options: tensor_traces.append(1) or trace_tensor(*rays, **options)
    assert_ray_caster_conformance(caster)
    assert tensor_traces, "the check passes over its tensor part if poses are refused"


def test_the_host_path_matches_mj_ray(create, query, device):
    trial, everything = Trial(create, device=device), query.RayTraceOutputs(True, True, True, True)
    caster, rays = trial.caster, (trial.origins, trial.directions, REACH)
    caster.update_pose(*trial.move())
    assert trial.expect(caster.trace(*rays, outputs=everything)) == set(range(-1, trial.models[0].ngeom))
    trial.expect(caster.trace(*rays, outputs=everything, min_distance=1.5), min_distance=1.5)

    rows = [2, 0]
    caster.update_pose(*(part[rows] for part in trial.move(rows)), env_ids=rows)
    trial.expect(caster.trace(*rays))
    trial.expect(caster.trace(trial.origins[rows], trial.directions[rows], REACH, rows), rows)
    assert caster.trace(trial.origins[0], trial.directions[0], REACH, []).distance.shape == (0, RAYS)


def test_the_tensor_path_reads_the_callers_poses_in_place(create, query, device):
    trial, everything = Trial(create, device=device), query.RayTraceOutputs(True, True, True, True)
    caster, packet = trial.caster, torch.zeros(ENVS, len(trial.names), 13, device=device)
    caster.bind_pose_layout(trial.names)
    caster.update_pose_tensor(query.RayPoseTensorView(trial.names, packet[..., :3], packet[..., 3:7]))
    rays, results = [floats(part).to(device) for part in (trial.origins, trial.directions)], []
    for inference in (True, False):
        packet[..., :7] = floats(np.concatenate(trial.move(), -1))
        with torch.inference_mode(inference):
            results.append(caster.trace_tensor(*rays, REACH, outputs=everything))
        trial.expect(results[-1])
    assert results[0].normal is results[1].normal

    rows = torch.tensor([2, 1], device=device)
    trial.expect(caster.trace_tensor(rays[0][rows], rays[1][rows], REACH, rows, everything), [2, 1])
    trial.expect(caster.trace_tensor(rays[0][1], rays[1][1], REACH, rows[1:]), [1])

    before = packet.clone()
    caster.update_pose(*(part[[1]] for part in trial.move([1])), env_ids=[1])
    trial.expect(caster.trace_tensor(*rays, REACH))
    assert torch.equal(packet, before)


def test_filters_match_mj_ray(create, query):
    trial = Trial(create)
    trial.caster.update_pose(*trial.move())

    def filtered(**constraints):
        outputs, ray_filter = query.RayTraceOutputs(geom_id=True), query.RayTraceFilter(**constraints)
        return trial.caster.trace(trial.origins, trial.directions, REACH, outputs=outputs, ray_filter=ray_filter)

    trial.expect(filtered(allowed_tags=["mujoco:geom_group:1"]), groups=[1])
    trial.expect(filtered(excluded_body_ids=[1]), exclude=1)
    for model in trial.models:
        model.geom_group[np.isin(model.geom_bodyid, [1, 2])] = 4
    trial.expect(filtered(excluded_ancestor_body_ids=[1]), groups=[0])
    assert not filtered(allowed_geom_ids=[]).hit.any()


def geometry_of(trial, query):
    fields = (np.array([getattr(model, f"geom_{name}") for model in trial.models]) for name in ("size", "pos", "quat"))
    enabled = np.array([model.geom_rgba[:, 3] > 0 for model in trial.models])
    meshes = np.tile(trial.collision.geom_mesh_ids, (ENVS, 1))
    return query.RayGeometryState(ENVS, trial.collision.geom_names, *fields, enabled, meshes)


@pytest.mark.parametrize("variable_geoms", [None, ["crate", "wedge", "egg"]])
@pytest.mark.parametrize("path", ["host", "tensor"])
def test_geometry_differs_between_environments(create, query, path, variable_geoms):
    trial = Trial(create, variable_geoms=variable_geoms)
    changes = [WORLD, WORLD.replace(".4 .3 .2", ".7 .2 .5"), WORLD.replace('mesh="wedge"', 'mesh="spike"')]
    trial.models[:] = (model_of(world, ASSETS) for world in changes)
    trial.models[0].geom("egg").rgba[3] = 0
    trial.datas[:] = map(mujoco.MjData, trial.models)
    trial.caster.update_pose(*trial.move())
    rays = trial.origins, trial.directions, REACH
    trial.caster.trace(*rays)
    state = geometry_of(trial, query)
    meshes, geom = state.geom_mesh_ids.copy(), trial.collision.geom_names.index
    meshes[2, geom("wedge")] = meshes[2, geom("spike")]
    state = replace(state, geom_mesh_ids=meshes)
    if path == "host":
        trial.caster.update_geometry(state, [0, 2])
        with pytest.raises(AssertionError):
            trial.expect(trial.caster.trace(*rays))
        trial.caster.update_geometry(state, [1])
    else:
        view = query.RayGeometryTensorView(
            torch.ones(ENVS, len(state.geom_names), 3),
            floats(state.geom_local_pos),
            floats(state.geom_local_quat),
            torch.tensor(state.geom_enabled),
            torch.tensor(state.geom_mesh_ids),
        )
        trial.caster.update_geometry_tensor(view)
        view.geom_sizes[:] = floats(state.geom_sizes)
        view.geom_sizes[:, geom("floor")] = 0.1
    trial.expect(trial.caster.trace(*rays, outputs=query.RayTraceOutputs(geom_id=True)))
    trial.expect(trial.caster.trace(trial.origins[[2]], trial.directions[[2]], REACH, [2]), [2])


def plane(query, **options):
    return query.RaySceneDescription(1, ("plane",), [[1, 1, 1]], [[0, 0, 0]], [[1, 0, 0, 0]], [0], **options)


def test_the_first_body_moves_and_its_plane_is_infinite(create, query):
    caster = create(2, 1)
    caster.materialize(plane(query))
    caster.update_pose([[[0, 0, 0.25]], [[0, 0, -1]]], [[[1, 0, 0, 0]]] * 2)
    close(caster.trace([[50, 0, 1]], [[0, 0, -1]], 5).distance, [[0.75], [2]])


def test_what_cannot_be_served_is_refused(create, query):
    from unisim.errors import BackendError

    trial = Trial(create, variable_geoms=["egg"])
    caster, (pos, quat), rays = trial.caster, trial.move(), (floats(trial.origins), floats(trial.directions))
    view = query.RayPoseTensorView(trial.names, floats(pos), floats(quat))
    with pytest.raises(BackendError, match="bind_pose_layout"):
        caster.update_pose_tensor(view)
    caster.bind_pose_layout(trial.names)
    refusals = {
        "give their triangles": lambda: create().materialize(trial.collision.scene),
        "not the scene that collision describes": lambda: create(collision=trial.collision).materialize(plane(query)),
        "'world' is static": lambda: caster.update_pose(pos + 1, quat),
        "body_pos must have the shape": lambda: caster.update_pose(pos[:1], quat),
        "in its order": lambda: caster.bind_pose_layout(trial.names[::-1]),
        "pos_w must be a tensor of torch.float32": lambda: caster.update_pose_tensor(replace(view, pos_w=pos)),
        "ray_origins must have the shape": lambda: caster.trace_tensor(rays[0][:2], rays[1], REACH),
        "there is no row 3": lambda: caster.trace_tensor(rays[0][0], rays[1][0], REACH, torch.tensor([3])),
        "num_rays must be": lambda: create(1, 0),
    }
    for message, call in refusals.items():
        with pytest.raises(TorchrayError, match=message):
            call()


@pytest.mark.parametrize("path", ["host", "tensor"])
def test_each_change_is_as_listed_and_only_its_geom_becomes_variable(create, query, path):
    for row in changes.rows("integrations.unisim"):
        trial = Trial(create, variable_geoms=["egg"])
        caster, geom, (pos, quat) = trial.caster, trial.collision.geom_names.index, trial.move()
        state, changed = geometry_of(trial, query), "wedge" if "mesh" in row.what else "crate"
        fields = {name: torch.tensor(x) for name, x in vars(state).items() if isinstance(x, np.ndarray)}
        fields = {name: x.float() if x.is_floating_point() else x for name, x in fields.items()}
        caster.update_pose(pos, quat)
        caster.update_geometry_tensor(query.RayGeometryTensorView(**fields))
        before = caster.trace(trial.origins, trial.directions, REACH).distance
        model = trial.models[1] = model_of(
            {
                "`geom_sizes`": WORLD.replace(".4 .3 .2", ".7 .2 .5"),
                "`geom_local_pos`": WORLD.replace('name="crate"', 'name="crate" pos="0 0 .5"'),
                "`geom_local_quat`": WORLD.replace('name="crate"', 'name="crate" quat="1 1 0 1"'),
                "`geom_mesh_ids`": WORLD.replace('mesh="wedge"', 'mesh="spike"'),
                "`geom_enabled`": WORLD.replace('name="crate"', 'name="crate" rgba="0 0 0 0"'),
                "a static body's pose": WORLD,
            }[row.what],
            ASSETS,
        )
        trial.datas[1], qpos = mujoco.MjData(model), trial.datas[1].qpos
        trial.datas[1].qpos = qpos
        mujoco.mj_forward(model, trial.datas[1])
        state = geometry_of(trial, query)
        meshes = state.geom_mesh_ids.copy()
        meshes[1, geom("wedge")] = meshes[1, geom("spike" if changed == "wedge" else "wedge")]
        state = replace(state, geom_mesh_ids=meshes)
        pos[1, 0, 0] = not row.followed
        with changes.as_listed(row, "'world' is static"):
            if path == "host":
                caster.update_pose(pos, quat)
                caster.update_geometry(state, [1])
            else:
                caster.bind_pose_layout(trial.names)
                caster.update_pose_tensor(query.RayPoseTensorView(trial.names, floats(pos), floats(quat)))
                for name, values in fields.items():
                    values.copy_(torch.tensor(getattr(state, name)))
            result = caster.trace(trial.origins, trial.directions, REACH, outputs=query.RayTraceOutputs(geom_id=True))
            trial.expect(result)
            assert (result.distance[1] != before[1]).any()
            assert set(caster._variables.geoms) == {geom("egg"), geom(changed)}
