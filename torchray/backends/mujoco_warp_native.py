"""Sensors served by MuJoCo Warp's own `rays` and BVH."""

import copy
import dataclasses
import itertools
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchray.backends.mujoco_warp import MujocoWarpBackend
from torchray.checks import Array
from torchray.contract import Support
from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene.description import Description
from torchray_kernels import layout

# How many solids a ray can start inside, when their back faces are culled.
CULLING_HOPS = 4
DIFFERENCES = {
    "native_geometry": (
        Support.APPROXIMATE,
        "a near clip is a hop, which casts anew from that distance; culled back faces of primitives are passed by "
        f"up to {CULLING_HOPS} hops; infinite planes end after 1 km; ties go to any geom",
    ),
    "rigid_mesh": (Support.APPROXIMATE, "back faces are never hit, and can hide the rest of their mesh"),
    "hfield": (Support.APPROXIMATE, "back faces are never hit, and MuJoCo Warp 3.11 gives it no sides or base"),
    "pose_sync": (Support.EXACT, "rays meet the simulator's own state; the poses given only place the mounts"),
    "static_map": (Support.EXACT, "static geoms are in every world's tree, which is refitted at each cast"),
    "selected_rows": (Support.EXACT, "other rows keep their values, but are traced all the same"),
    "per_env_geometry_size": (Support.EXACT, "the model's own sizes are read at each cast"),
    "dynamic_hfield": (Support.UNSUPPORTED, "MuJoCo Warp makes a mesh of a height field once"),
    "per_env_hfield": (Support.UNSUPPORTED, "MuJoCo Warp makes a mesh of a height field once"),
    "deformable_mesh": (Support.UNSUPPORTED, "MuJoCo Warp's rays meet no flex, and it builds a mesh's tree once"),
}


class NativeBackend(MujocoWarpBackend):
    """Takes what the backend "mujoco_warp" does, less `variable_geoms`."""

    NAME = "mujoco_warp_native"

    def __init__(self, *, mj_model: Any, model: Any, data: Any, kinematics: bool = True) -> None:
        super().__init__(mj_model=mj_model, model=model, data=data, kinematics=kinematics)

    def _describe(self, description: Description) -> Description:
        return dataclasses.replace(description, native=_Engine(self))


class _Engine:
    """A `scene.description.Native`."""

    name, differences = "MuJoCo Warp", DIFFERENCES

    def __init__(self, simulation: MujocoWarpBackend) -> None:
        self._simulation = simulation
        self._casters: WeakValueDictionary[bytes, _Selection] = WeakValueDictionary()

    def caster(self, selected: Array) -> "_Selection":
        caster = self._casters.get(selected.tobytes()) or _Selection(self._simulation, selected)
        self._casters[selected.tobytes()] = caster
        return caster

    def __reduce__(self) -> str:
        raise UnsupportedError("a native scene belongs to its running simulator, and cannot be pickled")


_selections: "WeakValueDictionary[int, _Selection]" = WeakValueDictionary()
_handles = itertools.count()


class _Selection:
    """MuJoCo Warp filters by group, so it is shown a model in which the selected geoms have a group to themselves."""

    def __init__(self, simulation: MujocoWarpBackend, selected: Array) -> None:
        self.simulation, self.handle, self.empty = simulation, next(_handles), not selected.any()
        self.envs, self.device = simulation.num_envs, simulation.device
        regrouped = copy.copy(simulation.mj_model)
        regrouped.geom_group[:], regrouped.flex_group[:] = ~selected[: regrouped.ngeom], 1
        with simulation.in_order(), torch.inference_mode(False):
            self.bodies = torch.tensor(np.r_[regrouped.geom_bodyid, -1], dtype=torch.int32, device=self.device)
            self.groups = simulation.wp.array(regrouped.geom_group, dtype=int)
            if not self.empty:
                self.context = simulation.mjw.create_render_context(
                    regrouped,
                    nworld=self.envs,
                    use_textures=False,
                    enabled_geom_groups=[0],
                    cam_active=[False] * regrouped.ncam,
                )
        _selections[self.handle] = self

    def __call__(
        self, origins: Tensor, directions: Tensor, near: Tensor, far: Tensor, miss: float, cull: bool
    ) -> dict[str, Tensor]:
        if origins.shape[0] not in (1, self.envs) or origins.device != self.device:
            raise TorchrayError(
                f"the simulator has {self.envs} worlds on {self.device}; "
                f"got rays for {origins.shape[0]} on {origins.device}"
            )
        size = directions.abs().amax(-1, keepdim=True)
        good = (size > 0) & size.isfinite() & (origins.abs().sum(-1, keepdim=True) <= layout.MAX_LENGTH)
        origins = torch.where(good, origins, 0).expand(self.envs, -1, -1)
        unit = torch.nn.functional.normalize(torch.where(good, directions / size, 1), dim=-1).expand_as(origins)
        wanted = good[..., 0] & (near <= far)
        start = torch.where(wanted, near, 0).expand(origins.shape[:2])
        for hop in range(1 + CULLING_HOPS * cull):
            ahead, geom, normal = torch.ops.torchray.native_rays(
                self.handle, origins + start[..., None] * unit, unit, not hop
            )
            distance, leaving = start + ahead, (normal * unit).sum(-1) > 0
            start = torch.where(leaving, distance + layout.HOP_GAP, start)
        hit = wanted & (geom >= 0) & (distance <= far) & ~(leaving & cull)
        distance, geom = torch.where(hit, distance, miss), torch.where(hit, geom, -1)
        normal = torch.where(hit[..., None], torch.where(leaving[..., None], -normal, normal), 0)
        found = {"distance": distance, "hit": hit, "geom_id": geom, "normal": normal, "body_id": self.bodies[geom]}
        return found | {"point": origins + distance[..., None] * unit * good}

    def rays(self, origins: Tensor, directions: Tensor, refit: bool) -> tuple[Tensor, Tensor, Tensor]:
        simulation, results = self.simulation, _blank(origins)
        mjw, wp = simulation.mjw, simulation.wp
        if self.empty or not origins.numel():
            return results
        vectors = (wp.from_torch(part.contiguous(), dtype=wp.vec3) for part in (origins, directions))
        arrays = (
            wp.from_torch(part, dtype=kind) for part, kind in zip(results, (wp.float32, wp.int32, wp.vec3), strict=True)
        )
        with simulation.in_order():
            model = copy.copy(simulation.model)
            model.geom_group = self.groups
            if refit:
                mjw.refit_bvh(model, simulation.data, self.context)
            only_first, no_body = wp.types.vector(6, float)(1, 0, 0, 0, 0, 0), wp.full(origins.shape[1], -1, dtype=int)
            mjw.rays(model, simulation.data, *vectors, only_first, True, no_body, *arrays, self.context)
        return results


def _blank(origins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = origins.shape[:2]
    return origins.new_zeros(shape), origins.new_full(shape, -1, dtype=torch.int32), origins.new_zeros(*shape, 3)


_library = torch.library.Library("torchray", "FRAGMENT")
_library.define(
    "native_rays(int handle, Tensor origins, Tensor directions, bool refit) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)
_library.impl("native_rays", lambda handle, *rays: _selections[handle].rays(*rays), "CompositeExplicitAutograd")
torch.library.register_fake("torchray::native_rays", lambda handle, origins, *rest: _blank(origins), lib=_library)
