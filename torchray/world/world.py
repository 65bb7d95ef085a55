"""`World`: a scene on a device, and the one place that casts into it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchray import checks, ledger, ops
from torchray.contract.capabilities import CAPABILITIES, Capabilities, allowed_approximations
from torchray.errors import TorchrayError, UnsupportedError
from torchray.kernels import KERNELS
from torchray.module import DeviceModule, by_row, differentiated
from torchray.ops import rays as in_torch
from torchray.scene.scene import Scene, require_scene
from torchray.scene.variables import Variables
from torchray.world import gradients, joining
from torchray.world.support import capabilities
from torchray_kernels import layout
from torchray_kernels.query import Geometry, Poses, Rays

POSE_KEYS = ("body_pos", "body_quat")
Tensors = dict[str, Tensor]
_OTHER_WORLD = "these poses come from a backend whose world is not the one that this module sees"
_REMEDY = (
    "Build it on backend.scene; or, if its scene is a copy of that, get the poses with backend.poses(module). "
    'To cast into its own scene all the same, give it state.select("body_pos", "body_quat")'
)


class Held(NamedTuple):
    """Only the due rows are traced, into tensors that keep the others."""

    results: Mapping[str, Tensor]
    due: Tensor


def world_of(scene: Scene, kernel: str = "auto", allow_approximate: Iterable[str] = ()) -> "World":
    return (World if require_scene(scene).description.native is None else NativeWorld)(scene, kernel, allow_approximate)


class World(DeviceModule):
    """Its geometry belongs to the scene, which hands the same tensors to every world on a device."""

    variables: Any
    joined = False  # whether it has left the scene that it was built on for a backend's

    def __init__(self, scene: Scene, kernel: str, allow_approximate: Iterable[str]) -> None:
        super().__init__()
        self.scene, self.kernel = scene, checks.choice("kernel", kernel, KERNELS)
        description = scene.description
        self.num_bodies = len(scene.body_names)
        self.body_moves = self.own(torch.from_numpy(~description.body_static))
        moves = ~description.body_static[description.body][scene.selection]
        kinds = set(compress(scene.kind, scene.selection))
        self.needs_poses = bool(moves.any())
        self.bodies_read = frozenset(description.body[scene.selection][moves].tolist())
        # The frames of a backend that its sensor uses: a kind, and a place among the scene's.
        self.frames_read: frozenset[tuple[str, int]] = frozenset()
        self.allowed = allowed_approximations(allow_approximate)
        self.required: tuple[str, ...] = ()
        used = {
            "pose_sync": moves.any(),
            "static_map": not moves.all(),
            "rigid_mesh": "mesh" in kinds,
            "hfield": "hfield" in kinds,
        }
        self.require("native_geometry", "device_output", *compress(used, used.values()))
        self.take_variables()

    def take_variables(self) -> None:
        # Only those that it was built on are a submodule, since a pickle is rebuilt on that scene.
        if not self.joined:
            self.built_on = self.scene.variables
        vars(self)["variables"] = self.scene.variables
        self.key = "" if self.variables is None else joining.PREFIX + self.variables.token
        self.bind()

    def meet(self, variables: Variables | None) -> None:
        """Poses come from a backend with these variables. If it was built on a copy of that scene, it joins them."""
        own = self.variables
        if variables is None or variables is own:
            return
        if own is not None and joining.varies(own):
            may_leave = own.followed or self.joined
        elif joining.varies(variables):
            may_leave = True
        else:
            # It stays free to serve any backend, but this one refuses the changes that it would miss.
            if self not in variables.worlds and joining.alike(self.scene.description, variables.encoding.description):
                variables.worlds.add(self)
            return
        if may_leave and joining.alike(self.scene.description, variables.encoding.description):
            if self.is_captured:
                raise UnsupportedError(_OTHER_WORLD + ", and a CUDA graph has been captured with it. " + _REMEDY)
            if own is not None:
                own.worlds.discard(self)
            self.scene = Scene(
                variables.encoding, self.scene.selection, variables.to(self.device), self.scene.appearance
            )
            self.joined = True
            self.take_variables()
        elif not joining.is_as_described(variables):
            raise TorchrayError(f"{_OTHER_WORLD}. {_REMEDY}")

    def _check_source(self, inputs: Mapping[str, Tensor]) -> None:
        keys = [key for key in inputs if joining.is_key(key)]
        own = self.variables
        if (
            not keys
            and joining.MARKED in inputs
            and own is not None
            and joining.varies(own)
            and (own.followed or self.joined)
        ):
            keys = [key for key in [getattr(inputs[joining.MARKED], "world_key", None)] if key]
        if self.key in keys or not (keys or self.joined):
            return
        if keys:
            variables = None if torch.compiler.is_compiling() else joining.named(keys[-1])
            if variables is None:
                raise TorchrayError(f"{_OTHER_WORLD}. {_REMEDY}")
            self.meet(variables)
        elif self.variables.encoded is not None or self.variables.frames:
            raise TorchrayError(
                "this module sees the changed world of a backend whose poses it has read, and these are not from it; "
                "get them with backend.poses(module), or build a module for each backend"
            )

    def bind(self) -> None:
        """Take the scene's tensors. Its variables call this again when more geoms come to vary."""
        self.geometry: Any = tuple(self.scene.geometry(self.device))
        self.varies = self.shows_shapes = False
        if self.variables is not None:
            self.variables.worlds.add(self)
            own = self.variables.encoded
            self.varies = own is not None and bool(self.scene.selection[own.layout.geoms].any())
            self.shows_shapes = own is not None and own.surfaces is not None
        if self.device.type != "meta" and (not self.varies or self.variables.device == self.device):
            # Now, so that no step has to read them.
            ops.check_geometry(self._geometry(), self.variants)

    def _geometry(self) -> Geometry:
        geoms, surfaces, *trees = self.geometry
        # Variables move with whichever sensor moved last, so their pool is looked up anew.
        return Geometry(geoms, self.variables.encoded.surfaces if self.shows_shapes else surfaces, *trees)

    @property
    def is_captured(self) -> bool:
        return ops.CAPTURED in vars(self.geometry[-1])

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.scene, device=self.device, kernel=self.kernel)

    @property
    def variants(self) -> Tensor | None:
        return self.variables.encoded.words if self.varies else None

    def require(self, *uses: str, envs: int | None = None) -> None:
        """Refuse now what a module would use and cannot have. Outputs that need no capability may be among `uses`."""
        names = (f"raycast.{'geom_id' if use == 'face_id' else use}" for use in uses)
        self.required += tuple(name for name in names if name in CAPABILITIES)
        self.capabilities.require(*self.required, allow_approximate=self.allowed)
        self.check_envs(envs)

    def check_envs(self, envs: int | None) -> None:
        held = envs is not None and self.variables is not None and self.variables.encoded is not None
        if held and envs != self.variables.num_envs:
            raise TorchrayError(f"the scene's variables are for {self.variables.num_envs} environments, not {envs}")

    def poses(self, inputs: Mapping[str, Tensor], envs: int) -> Poses:
        self._check_source(inputs)
        self.check_envs(envs)
        if "body_pos" not in inputs:
            return Poses(variants=self.variants)
        for name, width in (("body_pos", 3), ("body_quat", 4)):
            tensor = inputs[name]
            if tensor.shape[1:] != (self.num_bodies, width):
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
        return Poses(inputs["body_pos"], inputs["body_quat"], self.variants)

    def cast(
        self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None = None, headroom: float = 0.0
    ) -> Tensors:
        """With `into`, the results may be its own tensors. `ops.ground` explains `headroom`."""
        moved = rays.origins, rays.directions, rays.frame_pos, rays.frame_quat, rays.mount, rays.point_frame
        if not differentiated(poses.pos, poses.quat, *moved):
            return self._trace(outputs, poses, rays, into, headroom)
        needed, plain = list(dict.fromkeys([*outputs, *gradients.NEEDS])), in_torch.unmeasured(rays)
        hits = self._trace(needed, Poses(*map(_detached, poses)), Rays(*map(_detached, plain)), None, headroom)
        hits = gradients.attach(hits, *in_torch.in_world(rays), poses, self.body_moves)
        return kept(outputs, in_torch.measured(rays, hits), into)

    def _trace(self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None, headroom: float) -> Tensors:
        targets = None
        if into is not None:
            rays, targets = rays._replace(active=into.due), [into.results[name] for name in outputs]
        results = ops.cast(self._geometry(), poses, rays, " ".join(outputs), self.kernel, headroom, targets)
        return dict(zip(outputs, results, strict=True) if into is None else into.results)

    def extra_repr(self) -> str:
        return repr(self.scene)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.joined:
            self.variables.to(self.device)
        self.require()
        self.bind()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "geometry"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.take_variables()


class NativeWorld(World):
    """A simulator's own ray caster stands in for the kernels."""

    def bind(self) -> None:
        native: Any = self.scene.description.native
        self.geometry, self.varies = native.caster(self.scene.selection), False
        self.variables.worlds.add(self)

    @property
    def is_captured(self) -> bool:
        return False

    def require(self, *uses: str, envs: int | None = None) -> None:
        if "face_id" in uses:
            raise UnsupportedError(f"{self.capabilities.backend} gives no face_id; leave it out")
        super().require(*uses, envs=envs)

    def _trace(self, outputs: Sequence[str], poses: Poses, rays: Rays, into: Held | None, headroom: float) -> Tensors:
        near, far = in_torch.limits(rays)
        # It cannot tell which geom a ray has passed, so it steps clear of it.
        near = near if rays.passed is None else near + layout.HOP_GAP
        hits = self.geometry(*in_torch.in_world(rays), near, far, rays.max_distance, rays.cull_backfaces)
        return kept(outputs, in_torch.measured(rays, hits), into)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def kept(outputs: Sequence[str], hits: Tensors, into: Held | None) -> Tensors:
    """What the op does with `into`, for results that were made for all rows."""
    if into is None:
        return {name: hits[name] for name in outputs}
    merged = {name: torch.where(by_row(into.due, hits[name]), hits[name], into.results[name]) for name in outputs}
    ledger.commit([into.results[name] for name in outputs], [merged[name].detach() for name in outputs], [])
    return merged
