"""MotrixSim: a `SceneModel` and its batched `SceneData`."""

from typing import Any

import numpy as np
import torch

from torchray import checks
from torchray.backends import motrix_shapes
from torchray.backends.host import HostBackend
from torchray.backends.parts import FROM_XYZW, IDENTITY, Body, Geom, Shape, assemble
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene.description import Attachment
from torchray.scene.selection import Names


class MotrixBackend(HostBackend):
    """Geom ids are Motrix's, and a link's body id is its index plus one.

    `geometry` is "visual", which needs the `msd.World` that `model` was built from, or "collision".
    The sizes of `variable_geoms` follow each environment's overrides.
    """

    def __init__(
        self,
        *,
        model: Any,
        data: Any,
        world: Any = None,
        geometry: str = "visual",
        variable_geoms: Names = (),
        device: torch.device | str = "cpu",
    ) -> None:
        motrix = optional("motrixsim")
        for name, value, expected in (("model", model, motrix.SceneModel), ("data", data, motrix.SceneData)):
            if not isinstance(value, expected):
                raise TorchrayError(f"{name} must be a motrixsim.{expected.__name__}; got {type(value).__name__}")
        visual = checks.choice("geometry", geometry, ("visual", "collision")) == "visual"
        if (visual or world is not None) and not isinstance(world, motrix.msd.World):
            raise TorchrayError(
                "a SceneModel holds no visual meshes or groups: pass world=motrixsim.msd.from_file(path), "
                f"which the model is built from, or geometry='collision' and no world; got {type(world).__name__}"
            )
        try:
            model.forward_kinematic(data)
        except RuntimeError as error:
            raise TorchrayError(f"data must be this model's, as SceneData(model) is: {error}") from None
        self._model, self._data, self._geoms = model, data, model.geoms
        envs = int(np.prod(data.shape))
        bodies = self._bodies(envs)
        geoms = motrix_shapes.describe_geoms(model, world, bodies, visual=visual)
        geoms = [self._unless_reshaped(index, geom) for index, geom in enumerate(geoms)]
        scene = assemble(bodies, geoms, envs=envs, variable=variable_geoms, sites=_sites(model))
        super().__init__(scene, num_envs=envs, device=device)
        self._check_sizes()

    def _bodies(self, envs: int) -> list[Body]:
        bodies, links = [Body("world", 0, True, IDENTITY)], self._model.links
        poses = self._model.get_link_poses(self._data).reshape(envs, len(links), 7)[0]
        for link, pose in zip(links, poses[:, FROM_XYZW], strict=True):
            parent = motrix_shapes.body_id(link.parent)
            bodies.append(Body(link.name or "", parent, bodies[parent].static and motrix_shapes.is_welded(link), pose))
        return bodies

    def _is_reshaped(self, index: int) -> bool:
        geom = self._geoms[index]
        return bool((geom.get_shape_override(self._data) != int(geom.shape)).any())

    def _unless_reshaped(self, index: int, geom: Geom) -> Geom:
        return geom._replace(shape=Shape("shape override")) if self._is_reshaped(index) else geom

    def _sizes(self, index: int) -> Array:
        sizes, geom = np.tile(self.scene.description.size[index], (self.num_envs, 1)), self._geoms[index]
        if self.scene.kind[index] in motrix_shapes.PRIMITIVES.values():
            overridden = geom.get_size_override(self._data).reshape(self.num_envs, -1)
            sizes[:, : overridden.shape[1]] = overridden
        return sizes

    def _check_sizes(self) -> None:
        scene = self.scene.description
        for index in np.setdiff1d(np.flatnonzero(self.scene.selection), self._sized).tolist():
            if (self._sizes(index) != scene.size[index]).any():
                raise TorchrayError(f"geom {scene.label(index)} has a size override; name it in variable_geoms")

    def read_poses(self, bodies: Array, out: Array) -> None:
        if len(bodies):
            # A step, and setting a joint, leave the poses of before.
            self._model.forward_kinematic(self._data)
            out[:] = self._model.get_link_poses(self._data, (bodies - 1).tolist()).reshape(out.shape)[..., FROM_XYZW]

    def read_sizes(self, geoms: Array, out: Array) -> None:
        for slot, index in enumerate(geoms.tolist()):
            if self._is_reshaped(index):
                raise UnsupportedError(
                    f"geom {self.scene.description.label(index)} has a shape override, and only sizes are followed; "
                    "take it out of variable_geoms, and exclude it from the scene"
                )
            out[:, slot] = self._sizes(index)


def _sites(model: Any) -> dict[str, Attachment]:
    return {
        site.name: Attachment(
            motrix_shapes.body_id(site.parent_link),
            tuple(site.local_pos.tolist()),
            tuple(np.roll(site.local_quat, 1).tolist()),
        )
        for site in model.sites
        if site.name
    }
