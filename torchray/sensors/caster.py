"""The part of every sensor that holds its scene and calls the op."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchray import checks, ops
from torchray.contract.capabilities import CAPABILITIES, Capabilities, allowed_approximations
from torchray.errors import TorchrayError, UnsupportedError
from torchray.module import DeviceModule, update_rows
from torchray.scene.scene import Scene, require_scene
from torchray.sensors import gradients
from torchray.sensors.keyed import Tensors
from torchray.sensors.rays import Rays
from torchray.world.support import capabilities
from torchray_kernels.query import Geometry, Poses

POSE_KEYS = ("body_pos", "body_quat")


class Held(NamedTuple):
    results: Tensors
    due: Tensor


def leave_out(body_pos: Tensor, bodies: frozenset[int]) -> None:
    """Marks poses that lack these bodies, so that a module that needs one refuses them and does not just miss it."""
    vars(body_pos)["_left_out"] = bodies


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def keep_hits(outputs: Sequence[str], hits: Tensors, into: Held | None) -> Tensors:
    return {
        name: hits[name] if into is None else update_rows(into.results[name], into.due, hits[name]) for name in outputs
    }


class SceneCaster(DeviceModule):
    """Its geometry belongs to the scene, which hands the same tensors to every caster on a device."""

    def __init__(
        self,
        scene: Scene,
        min_distance: float,
        max_distance: float,
        cull_backfaces: bool,
        kernel: str,
        allow_approximate: Iterable[str],
    ) -> None:
        super().__init__()
        self.scene = require_scene(scene)
        self.min_distance = checks.number("min_distance", min_distance)
        self.max_distance = checks.number("max_distance", max_distance)
        ops.check_range(self.min_distance, self.max_distance)
        self.cull_backfaces = bool(cull_backfaces)
        self.kernel = checks.choice("kernel", kernel, ops.KERNELS)
        description, self.variables = scene.description, scene.variables
        self.num_bodies = len(scene.body_names)
        self.body_moves = self._own(torch.from_numpy(~description.body_static))
        moves, kinds = (
            ~description.body_static[description.body][scene.selection],
            set(compress(scene.kind, scene.selection)),
        )
        self.needs_poses = bool(moves.any())
        self.bodies_read = frozenset(description.body[scene.selection][moves].tolist())
        self.allowed = allowed_approximations(allow_approximate)
        self.required: tuple[str, ...] = ()
        used = {
            "pose_sync": moves.any(),
            "static_map": not moves.all(),
            "rigid_mesh": "mesh" in kinds,
            "hfield": "hfield" in kinds,
        }
        if self.variables is not None:
            used |= {"per_env_geometry_size": bool(self.variables.geoms), "dynamic_hfield": bool(self.variables.fields)}
        self.require("native_geometry", "device_output", *compress(used, used.values()))
        self._bind()

    def _bind(self) -> None:
        native = self.scene.description.native
        self.native = None if native is None else native.caster(self.scene.selection)
        self.geometry = tuple(self.scene.geometry(self.device)) if native is None else ()
        if native is None and self.device.type != "meta":
            # Now, so that no step has to read them.
            ops.check_geometry(self._geometry(), self.variants)

    def _geometry(self) -> Geometry:
        geoms, surfaces, *trees = self.geometry
        # Variables move with whichever sensor moved last, so their pool is looked up anew.
        if self.variables is not None and self.variables.surfaces is not None:
            surfaces = self.variables.surfaces
        return Geometry(geoms, surfaces, *trees)

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.scene, device=self.device, kernel=self.kernel)

    @property
    def variants(self) -> Tensor | None:
        return None if self.variables is None else self.variables.variants

    def require(self, *uses: str, envs: int | None = None) -> None:
        """Refuse now what a module would use and cannot have. Outputs that need no capability may be among `uses`."""
        if "face_id" in uses and self.scene.description.native is not None:
            raise UnsupportedError(f"{self.capabilities.backend} gives no face_id; leave it out")
        names = (f"raycast.{'geom_id' if use == 'face_id' else use}" for use in uses)
        self.required += tuple(name for name in names if name in CAPABILITIES)
        self.capabilities.require(*self.required, allow_approximate=self.allowed)
        self.check_envs(envs)

    def check_envs(self, envs: int | None) -> None:
        if self.variables is not None and envs is not None and envs != self.variables.num_envs:
            raise TorchrayError(f"the scene's variables are for {self.variables.num_envs} environments, not {envs}")

    def poses(self, inputs: Tensors, envs: int) -> Poses:
        self.check_envs(envs)
        if "body_pos" not in inputs:
            return Poses(variants=self.variants)
        for name, width in zip(POSE_KEYS, (3, 4), strict=True):
            tensor = inputs[name]
            if tensor.dim() != 3 or tensor.shape[1] != self.num_bodies or tensor.shape[2] != width:
                raise TorchrayError(
                    f"{name} must have the shape [envs, {self.num_bodies}, {width}], a row for each of the scene's "
                    f"bodies with the world first; got {list(tensor.shape)}"
                )
            if tensor.dtype != torch.float32:
                raise TorchrayError(f"{name} must be torch.float32; got {tensor.dtype}. Convert it with .float()")
            if tensor.device != self.device:
                raise TorchrayError(
                    f"{name} is on {tensor.device} and the module on {self.device}; move one with .to()"
                )
        if not torch.compiler.is_compiling():
            for body in self.bodies_read.intersection(getattr(inputs["body_pos"], "_left_out", ())):
                raise TorchrayError(
                    f"these poses leave out the body {self.scene.body_names[body] or body!r}; "
                    "give backend.poses() every module that will read them, or none"
                )
        return Poses(inputs["body_pos"], inputs["body_quat"], self.variants)

    def cast(self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None = None) -> Tensors:
        """With `into`, only its due rows are traced, and the results may be its own tensors."""
        if not gradients.wanted(*poses, *rays.differentiable()):
            return self._trace(outputs, poses, rays, into)
        needed = list(dict.fromkeys([*outputs, *gradients.NEEDS]))
        plain = Rays(*map(_detached, rays))._replace(gain=None, offset=None, fill=None)
        hits = self._trace(needed, Poses(*map(_detached, poses)), plain, None)
        hits = gradients.attach(hits, *rays.in_world(), poses, self.body_moves)
        return keep_hits(outputs, rays.measured(hits), into)

    def _trace(self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None) -> Tensors:
        if self.native is not None:
            hits = self.native(
                *rays.in_world(),
                *rays.limits(self.min_distance, self.max_distance),
                self.max_distance,
                self.cull_backfaces,
            )
            return keep_hits(outputs, rays.measured(hits), into)
        origins, directions, *optional, heading, columns, gain, offset, fill = rays
        query: tuple[Any, ...] = (*self._geometry(), poses.pos, poses.quat, origins, directions)
        query += self.min_distance, self.max_distance, " ".join(outputs)
        query += self.cull_backfaces, *optional, poses.variants, self.kernel, heading, columns, gain, offset, fill
        if into is None:
            return dict(zip(outputs, torch.ops.torchray.cast.default(*query), strict=True))
        torch.ops.torchray.cast_into.default([into.results[name] for name in outputs], into.due, *query)
        return into.results

    def extra_repr(self) -> str:
        return f"{self.scene}, {self.min_distance:g} to {self.max_distance:g} m"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.require()
        self._bind()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("geometry", "native")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind()
