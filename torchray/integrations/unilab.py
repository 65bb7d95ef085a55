"""An observation term for UniLab's manager-based environments."""

# ruff: noqa: E402
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray.backends.differences import Differences
from torchray.backends.parts import Change, varied
from torchray.contract.protocols import Key
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.integrations.served import Make, make_pipeline, output_key, read
from torchray.integrations.unisim_scene import differences_of, geometry_of, scene_from_collision
from torchray.rows import Rows
from torchray.scene import Scene
from torchray.scene.selection import Names

optional("unilab")
from unilab.envs.mdp import RayPatternCfg, RayRingPatternCfg
from unilab.managers.manager_base import ManagerTermBase

__all__ = ["Observation"]

# UniLab's other randomisations are of masses, friction, gains and forces.
CHANGES = (
    Change("`write_geom_size_to_sim`", True, "at each reset"),
    Change("a model variant's sizes, poses and meshes", True, "also a geom that it lacks, or gives an alpha of 0"),
    Change(
        "a model variant that shows a transparent geom", False, "give the geom an alpha above 0 in the first variant"
    ),
)


class Observation(ManagerTermBase):
    """Use it as an `ObservationTermCfg`'s `func`. It gives one output of a sensor, as float32 [envs, n].

    Its `params` are `make`, a function (scene, num_envs) that builds a sensor or a `Pipeline`; `key`, the output,
    by default the first; and `variable_geoms`, which vary from the start.
    """

    def __init__(self, cfg: Any, env: Any) -> None:
        super().__init__(env)
        params = dict(cfg.params)
        if "make" not in params or params.keys() - {"make", "key", "variable_geoms"}:
            raise TorchrayError(f"params takes 'make', and may have 'key' and 'variable_geoms'; got {list(params)}")
        envs, device, entities = env.num_envs, torch.device(env.device), env.scene.entities
        named = params.get("variable_geoms")
        self.scene = varied(_scene_of(env.backend, entities), envs, () if named is None else named)
        self._has_variants = env.cfg.scene.fixed_variant_plan is not None or env.cfg.scene.entity_variant is not None
        self._on_mujoco = env.backend.backend_type == "mujoco"
        geoms = np.arange(env.backend.model.ngeom if self._on_mujoco else 0)
        self._differences = Differences(self.scene, geoms) if self._on_mujoco else differences_of(self.scene)
        self.pipeline = make_pipeline(params["make"], self.scene, envs, device)
        self._key = output_key(self.pipeline, params.get("key"))
        self.observation_width = math.prod(self.pipeline.specs[self._key].shape)
        # UniLab reads the poses of all entities for a term that has one of these. Its rays are never cast.
        self.ray_pattern = RayPatternCfg(
            next(iter(entities)), RayRingPatternCfg(1, 0, 0), max_distance=1, attachment_body_name="world"
        )
        self._sources = self._find_bodies(entities, device)
        with torch.inference_mode(False):
            identity = torch.tensor([0.0, 0, 0, 1, 0, 0, 0], device=device)
            self._pos, self._quat = identity.repeat(envs, len(self.scene.body_names), 1).split([3, 4], -1)
        self._step: int | None = None

    def _find_bodies(self, entities: Any, device: torch.device) -> list[tuple[str, tuple[str, ...], Tensor]]:
        """Each entity's name, its bodies' names, and their ids in the scene."""
        names, sensors = self.scene.body_names, [lane.sensor for lane in self.pipeline.lanes]
        static = np.flatnonzero(self.scene.description.body_static).tolist()
        wanted, sources = {body for sensor in sensors for body in sensor.world.bodies_read}.difference(static), []
        for entity_name, entity in entities.items():
            bodies = _declared(entity, "body_names")
            ids = [self.scene.body_id(body) for body in bodies]
            if wanted.intersection(ids):
                sources.append((entity_name, bodies, torch.tensor(ids, device=device)))
                wanted = wanted.difference(ids)
        if wanted:
            raise TorchrayError(
                f"UniLab gives no pose for the bodies {[names[body] for body in sorted(wanted)]}; list them in an "
                "EntityCfg's body_names, or leave them out with scene.select(exclude_bodies=...)"
            )
        return sources

    def bind_read_phase(self) -> None:
        """UniLab calls this after its startup events."""
        if self._has_variants and self._on_mujoco:
            self._differences.follow(_variants(self._env.backend, self.scene))
        self._follow_geometry(first=True)

    def _follow_geometry(self, *, first: bool = False) -> None:
        """Reading makes the engine keep sizes for each environment, so it waits until a term can write them."""
        backend, variables = self._env.backend, self.scene.variables
        resized = "geom_size" in self._env._reset_state._randomization_defaults  # noqa: SLF001
        if not (resized or (first and self._has_variants) or (variables and variables.geoms and self._on_mujoco)):
            return
        if self._on_mujoco:
            self._differences.follow({"size": _field(backend, "size")})
            return
        try:
            state = backend.get_ray_geometry_state()
        except NotImplementedError as reason:
            raise UnsupportedError(
                f"the environments have different models or sizes, and {reason}; use UniLab's 'mujoco' backend"
            ) from None
        self._differences.follow(geometry_of(state, self.scene, self.num_envs, len(self.scene.meshes)))

    def reset(self, env_ids: Rows = None) -> None:
        self.pipeline.reset(env_ids)

    def __call__(
        self, env: Any, *, make: Make | None = None, key: Key | None = None, variable_geoms: Names | None = None
    ) -> Tensor:
        for entity, bodies, ids in self._sources:
            view = env.scene.read_plan.ray_pose_view(entity, bodies)
            self._pos.index_copy_(1, ids, view.pos_w)
            self._quat.index_copy_(1, ids, view.quat_w)
        # A task's reset owner may keep resets from observation terms, but it still zeroes the episode's length.
        inputs = {"body_pos": self._pos, "body_quat": self._quat, "reset": env.episode_length_buf == 0}
        resetting = self._step in (None, env.common_step_counter)
        self._step = env.common_step_counter
        if resetting:
            self._follow_geometry()
        if all(lane.sensor.num_envs is not None for lane in self.pipeline.lanes):
            # The call for a reset comes after that of its step, so the other rows need not be cast again.
            inputs["due"] = torch.full_like(inputs["reset"], not resetting)
        output: Tensor = read(self.pipeline, env.common_step_counter, **inputs)[self._key]
        return output.reshape(self.num_envs, -1).float()


def _field(backend: Any, name: str) -> Tensor:
    """UniSim's own report takes a Python step for each geom of each environment, and fails on several meshes."""
    return torch.from_numpy(backend._pool.expand(f"geom_{name}"))  # noqa: SLF001


def _variants(backend: Any, scene: Scene) -> dict[str, Tensor]:
    """What model variants may differ in, apart from sizes."""
    model, kind, material = backend.model, _field(backend, "type"), _field(backend, "matid").long()
    alphas = torch.from_numpy(np.r_[model.mat_rgba[:, 3], 0])
    shown = torch.where(material >= 0, alphas[material], _field(backend, "rgba")[..., 3]) != 0
    shown &= kind != int(optional("mujoco").mjtGeom.mjGEOM_NONE)
    for geom in np.flatnonzero(shown.any(0).numpy() & ~scene.selection[: model.ngeom]).tolist():
        raise UnsupportedError(
            f"geom {scene.description.label(geom)} is transparent in the scene's model and not in a variant; "
            "give it an alpha above 0 there"
        )
    surface = _field(backend, "dataid") + model.nmesh * torch.from_numpy(np.isin(scene.kind[: model.ngeom], "hfield"))
    return {"pos": _field(backend, "pos"), "quat": _field(backend, "quat"), "surface": surface, "shown": shown}


def _scene_of(backend: Any, entities: Any) -> Scene:
    # The model itself also has static bodies, height fields and cameras, which UniSim's description loses.
    if backend.backend_type == "mujoco":
        return Scene.from_mujoco(backend.model)
    # With no body names, so that the world's own geoms are kept.
    collision = backend.get_ray_collision_description()
    if sum(mesh.asset_id.startswith("mujoco:mesh:") for mesh in collision.meshes) > 1:
        raise UnsupportedError("UniSim mixes up the faces of a model's meshes; use UniLab's 'mujoco' backend")
    sites = [site for entity in entities.values() for site in _declared(entity, "site_names")]
    try:
        frames = backend.get_ray_site_frames(sites)
    except NotImplementedError:
        frames = ()
    return scene_from_collision(collision, sites=frames)


def _declared(entity: Any, names: str) -> tuple[str, ...]:
    try:
        return tuple(getattr(entity, names))
    except NotImplementedError:
        return ()
