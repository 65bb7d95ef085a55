"""UniSim's `RayCaster`, on the host and on tensors."""

# ruff: noqa: E402
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchray import checks, ops
from torchray.backends.parts import Change, varied
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.integrations.alarm import Alarm
from torchray.integrations.unisim_scene import GEOMETRY, differences_of, geometry_of, scene_from_collision
from torchray.rows import resolve_rows
from torchray.scene import Scene
from torchray.scene.selection import Names
from torchray_kernels.query import Geometry

optional("unisim")
from unisim import ray_query
from unisim.errors import BackendError

__all__ = ["create_ray_caster"]

# UniSim's name for each optional output, and ours.
_OPTIONAL = {"hit_point": "point", "normal": "normal", "geom_id": "geom_id", "body_id": "body_id"}
# Each filter has its own tree, and this many are kept.
_FILTERS = 16
CHANGES = (
    *(Change(f"`{field}`", True, "") for field, _, _ in GEOMETRY.values()),
    Change("a static body's pose", False, "leave the body out of `static_bodies`"),
)
_CAPABILITIES = ray_query.RayCasterCapabilities(
    supports_pose_sync=True,
    supports_geometry_sync=True,
    supports_per_env_rays=True,
    supports_host_readback=True,
    supports_device_output=True,
    supports_tensor_pose_sync=True,
    supports_tensor_geometry_sync=True,
    supports_tensor_rays=True,
    supports_hit_point=True,
    supports_host_normal=True,
    supports_tensor_normal=True,
    supports_geom_id=True,
    supports_body_id=True,
    supports_static_filter=True,
    supports_min_distance=True,
    torch_devices=("cpu",),
    stream_event_ownership="caller",
)


def create_ray_caster(
    num_envs: int = 1,
    num_rays: int = 1,
    *,
    collision: Any = None,
    device: torch.device | str = "cpu",
    static_bodies: Names | None = None,
    variable_geoms: Names | None = None,
) -> Any:
    """A `unisim.ray_query.RayCaster`. `collision` is the `RayCollisionDescription` with the scene's meshes and tags.

    `static_bodies` stay at the identity pose, and share one tree; by default, the body named "world".
    Geoms that an update changes become variable, as `variable_geoms` are from the start.
    """
    return _Caster(num_envs, num_rays, collision, device, static_bodies, variable_geoms)


class _Caster(ray_query.RayCaster):
    caster_type = "torchray"
    _variables: Any
    _differences: Any

    def __init__(
        self, envs: int, rays: int, collision: Any, device: Any, static: Names | None, variable: Names | None
    ) -> None:
        self._envs, self._rays = checks.whole("num_envs", envs, least=1), checks.whole("num_rays", rays, least=1)
        if collision is not None:
            _require("collision", collision, ray_query.RayCollisionDescription)
        self._collision, self._device = collision, checks.device(device)
        self._static, self._variable = static, variable
        self._ray_capabilities = replace(_CAPABILITIES, torch_devices=(str(self._device),))
        self._scene: Scene | None = None
        self._closed = self._bound = False
        # The latest geometry, and whether it is the caller's tensors, which may change between calls.
        self._values: dict[str, Tensor] = {}
        self._is_view = False
        self._moved, self._changed = Alarm(), Alarm()
        self._buffers: dict[str, Tensor] = {}
        self._geometry = lru_cache(_FILTERS)(self._filtered)

    @property
    def num_envs(self) -> int:
        return self._envs

    @property
    def num_rays(self) -> int:
        return self._rays

    def materialize(self, scene: Any) -> None:
        if self._closed or self._scene is not None:
            raise BackendError("this ray caster is closed or already has a scene; create another")
        _require("scene", scene, ray_query.RaySceneDescription)
        if self._collision is None:
            if ray_query.RayGeomType.MESH in scene.geom_types:
                raise TorchrayError("the scene has meshes; give their triangles with create_ray_caster(collision=...)")
            collision = ray_query.RayCollisionDescription(scene)
        elif all(np.array_equal(value, getattr(self._collision.scene, name)) for name, value in vars(scene).items()):
            collision = self._collision
        else:
            raise TorchrayError("this is not the scene that collision describes; call materialize(collision.scene)")
        # UniSim resolves filters itself, so its bodies need not come parents first.
        described = scene_from_collision(replace(collision, body_parent_ids=None), self._static)
        self._scene = varied(described, self._envs, () if self._variable is None else self._variable)
        self._collision, self._variables = collision, self._scene.variables
        self._differences = differences_of(self._scene, self._device)
        self._variables.to(self._device)
        self._static_ids = self._upload(np.flatnonzero(described.description.body_static))
        with torch.inference_mode(False):
            identity = torch.tensor([0.0, 0, 0, 1, 0, 0, 0], device=self._device)
            self._own_poses = identity.repeat(self._envs, scene.num_bodies, 1)
        self._poses: Sequence[Tensor] = self._own_poses.split([3, 4], -1)

    def close(self) -> None:
        self._geometry.cache_clear()
        self._closed, self._scene, self._collision, self._values = True, None, None, {}
        self._variables = self._differences = None
        self._poses, self._own_poses, self._buffers = (), torch.empty(0), {}

    def _ready(self) -> Scene:
        if self._scene is None:
            raise BackendError("this ray caster is closed" if self._closed else "call materialize(scene) first")
        return self._scene

    def update_pose(self, body_pos: Any, body_quat: Any, env_ids: Any = None) -> None:
        scene, rows = self._ready().description, self._resolve_selected_rows(env_ids)
        shape = len(rows), len(scene.body_names)
        poses = np.concatenate(
            [
                checks.array("body_pos", body_pos, (*shape, 3)),
                checks.unit_quaternions("body_quat", body_quat, (*shape, 4)),
            ],
            -1,
        )
        self._refuse_moved((np.abs(poses[:, scene.body_static][..., [0, 1, 2, 4, 5, 6]]) > 1e-6).any((0, 2)))
        # Other rows keep what a tensor view last held, and the caller's tensors are not written to.
        self._own_poses.copy_(torch.cat(list(self._poses), -1).detach())
        self._own_poses[self._upload(rows)] = self._upload(poses.astype(np.float32))
        self._poses = self._own_poses.split([3, 4], -1)

    def _refuse_moved(self, moved: Any) -> None:
        """`moved` is a mask of the static bodies."""
        if moved.any():
            scene = self._ready().description
            name = scene.body_names[np.flatnonzero(scene.body_static)[moved.argmax()]]
            raise TorchrayError(
                f"the body {name!r} is static, and stays at the identity pose; "
                "to move it, give create_ray_caster static_bodies without it"
            )

    def bind_pose_layout(self, body_names: Sequence[str]) -> None:
        self._check_layout(body_names)
        self._bound = True

    def _check_layout(self, body_names: Sequence[str]) -> None:
        if tuple(body_names) != self._ready().body_names:
            raise TorchrayError(
                f"body_names must be the scene's, in its order: {self._ready().body_names!r:.200}; "
                f"got {body_names!r:.200}"
            )

    def update_pose_tensor(self, pose: Any) -> None:
        self._check_layout(_require("pose", pose, ray_query.RayPoseTensorView).body_names)
        if not self._bound:
            raise BackendError("call bind_pose_layout(body_names) first")
        shape = self._envs, len(pose.body_names)
        self._poses = self._given("pos_w", pose.pos_w, (*shape, 3)), self._given("quat_w", pose.quat_w, (*shape, 4))

    def update_geometry(self, geometry: Any, env_ids: Any = None) -> None:
        _require("geometry", geometry, ray_query.RayGeometryState)
        scene, rows = self._ready(), self._upload(self._resolve_selected_rows(env_ids))
        given = geometry_of(geometry, scene, self._envs, self._collision.num_meshes)
        before = self._values or {
            name: x.expand(self._envs, *x.shape) for name, x in self._differences.described.items()
        }
        self._values = {
            name: before[name].detach().float().index_copy(0, rows, x.to(self._device, torch.float32)[rows])
            for name, x in given.items()
        }
        self._is_view = False
        self._follow(None)

    def update_geometry_tensor(self, geometry: Any) -> None:
        _require("geometry", geometry, ray_query.RayGeometryTensorView)
        shape, first = (self._envs, len(self._ready().geom_names)), not self._is_view
        self._values = {
            name: self._given(field, getattr(geometry, field), (*shape, *tail), dtype)
            for name, (field, tail, dtype) in GEOMETRY.items()
        }
        self._is_view = True
        if first:
            # A GPU cannot say in time which geoms a step has changed, so there all vary unless some are named.
            unnamed = self._device.type != "cpu" and self._variable is None
            self._follow(np.ones(shape[1], bool) if unnamed else None)

    def _follow(self, differing: Any) -> None:
        before = self._variables.encoded
        self._differences.follow(self._values, differing)
        if self._variables.encoded is not before:
            self._geometry.cache_clear()

    def _follow_views(self) -> None:
        if len(self._static_ids):
            pos, quat = (part.index_select(1, self._static_ids) for part in self._poses)
            self._refuse_moved(self._moved.pass_on((torch.cat([pos, quat[..., 1:]], -1).abs() > 1e-6).any(2).any(0)))
        if not self._is_view:
            return
        if self._device.type == "cpu":
            self._follow(None)
            return
        late = self._changed.pass_on(self._differences.differing(self._values))
        late[list(self._variables.geoms)] = False
        self._follow(late)
        if late.any():
            raise TorchrayError(
                f"geom {self._ready().description.label(int(late.argmax()))} has changed, and a trace missed that; "
                "name it in variable_geoms, or name none"
            )

    def trace(
        self,
        ray_origins: Any,
        ray_directions: Any,
        max_distance: float,
        env_ids: Any = None,
        outputs: Any = None,
        *,
        min_distance: float = 0.0,
        ray_filter: Any = None,
    ) -> Any:
        self._ready()
        rows = self._resolve_selected_rows(env_ids)
        rays = self._resolve_ray_batch(ray_origins, ray_directions, len(rows))
        origins, directions = (self._upload(part.astype(np.float32)) for part in rays)
        ids = None if env_ids is None else self._upload(rows)
        results = {name: self._allocate(name, len(rows)) for name in self._wanted(outputs, tensor=False)}
        self._cast(results, origins, directions, ids, min_distance, max_distance, ray_filter)
        return ray_query.RayTraceResult(**{name: values.cpu().numpy() for name, values in results.items()})

    def trace_tensor(
        self,
        ray_origins: Any,
        ray_directions: Any,
        max_distance: float,
        env_ids: Any = None,
        outputs: Any = None,
        *,
        min_distance: float = 0.0,
        ray_filter: Any = None,
    ) -> Any:
        self._ready()
        ids = None
        if env_ids is not None:
            ids = resolve_rows(self._given("env_ids", env_ids, None, torch.int64), self._envs, self._device)
        rows = self._envs if ids is None else len(ids)
        origins, directions = (
            self._ray_batch(name, rays, rows)
            for name, rays in (("ray_origins", ray_origins), ("ray_directions", ray_directions))
        )
        results = {}
        for name in self._wanted(outputs, tensor=True):
            if name not in self._buffers:
                self._buffers[name] = self._allocate(name, self._envs)
            results[name] = self._buffers[name] if ids is None else self._buffers[name][:rows]
        self._cast(results, origins, directions, ids, min_distance, max_distance, ray_filter)
        return ray_query.RayTraceTensorResult(**results)

    def _ray_batch(self, name: str, rays: Any, rows: int) -> Tensor:
        shapes = (self._rays, 3), (rows, self._rays, 3)
        if self._given(name, rays, None).shape not in shapes:
            raise TorchrayError(f"{name} must have the shape {shapes[0]} or {shapes[1]}; got {tuple(rays.shape)}")
        batch: Tensor = rays.expand(shapes[1])
        return batch

    def _wanted(self, outputs: Any, *, tensor: bool) -> list[str]:
        request = self._check_trace_outputs(outputs, tensor=tensor)
        return ["distance", "hit", *(name for name in _OPTIONAL if getattr(request, name))]

    def _allocate(self, name: str, rows: int) -> Tensor:
        dtype, tail = ops.OUTPUTS[_OPTIONAL.get(name, name)]
        with torch.inference_mode(False):
            return torch.empty(rows, self._rays, *tail, dtype=dtype, device=self._device)

    @torch.no_grad()
    def _cast(
        self,
        results: dict[str, Tensor],
        origins: Tensor,
        directions: Tensor,
        ids: Tensor | None,
        near: float,
        far: float,
        ray_filter: Any,
    ) -> None:
        near = self._check_trace_query(far, near, ray_filter)
        self._follow_views()
        geometry = self._geometry(ray_filter)
        if not len(origins):
            return
        pos, quat, variants = (
            part if ids is None or part is None else part.index_select(0, ids)
            for part in (*self._poses, self._ready().variants)
        )
        names = " ".join(_OPTIONAL.get(name, name) for name in results)
        query = *geometry, pos, quat, origins, directions, near, float(far), names
        torch.ops.torchray.cast_into(list(results.values()), None, *query, variants=variants)

    def _filtered(self, ray_filter: Any) -> Geometry:
        scene = self._ready()
        if ray_filter is not None:
            scene = scene.select(geoms=ray_filter.geom_mask(self._collision))
        return scene.geometry(self._device)

    def _upload(self, array: Any) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(array).to(self._device)

    def _given(
        self, name: str, tensor: Any, shape: tuple[int, ...] | None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.device != self._device:
            found = f"{tensor.dtype} on {tensor.device}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TorchrayError(f"{name} must be a tensor of {dtype} on {self._device}; got {found}")
        if shape is not None and tensor.shape != shape:
            raise TorchrayError(f"{name} must have the shape {shape}; got {tuple(tensor.shape)}")
        return tensor


def _require(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TorchrayError(f"{name} must be a {kind.__name__}; got {type(value).__name__}")
    return value
