"""MotrixSim: a `SceneModel` and its batched `SceneData`."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn import Module

from torchray import checks
from torchray.backends import motrix_shapes
from torchray.backends.differences import Differences
from torchray.backends.host import HostBackend
from torchray.backends.parts import FROM_XYZW, IDENTITY, Body, Change, Geom, Shape, assemble
from torchray.checks import Array
from torchray.errors import TorchrayError, UnsupportedError
from torchray.extras import optional
from torchray.scene.description import Attachment
from torchray.scene.selection import Names

# A SceneModel cannot change, and the other overrides in its data are of masses, friction and gains.
CHANGES = (
    Change("`Mocap.set_pose`", True, "as any moving body"),
    Change("`set_size_override`", True, "also the `size` of `set_shape_override`"),
    Change("`set_shape_override` to a mesh variant", True, "in visual geometry"),
    Change("`set_shape_override` to another kind", False, "make the backend afterwards, and exclude the geom"),
    Change("`SceneData.reset`", True, "it takes the overrides back"),
)


class MotrixBackend(HostBackend):
    """Geom ids are Motrix's, and a link's body id is its index plus one.

    `geometry` is "visual", which needs the `msd.World` that `model` was built from, or "collision".
    Each environment's overrides are followed. `variable_geoms` vary from the start.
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
        geoms, variants = motrix_shapes.describe_geoms(model, world, bodies, visual=visual)
        geoms = [self._unless_reshaped(index, geom) for index, geom in enumerate(geoms)]
        spares = [shape for shapes in variants.values() for shape in shapes]
        scene = assemble(bodies, geoms, envs=envs, variable=variable_geoms, sites=_sites(model), spares=spares)
        super().__init__(scene, num_envs=envs, device=device)
        sized = np.isin(scene.kind, list(motrix_shapes.PRIMITIVES.values())) & scene.selection
        self._surfaces = {
            geom: np.array([scene.encoding.surface_index[shape.surface] for shape in shapes])
            for geom, shapes in variants.items()
            if scene.kind[geom] == "mesh"
        }
        self._sized, self._varied = (
            Differences(scene, np.flatnonzero(sized)),
            Differences(scene, np.array([*self._surfaces], int)),
        )
        self._follow()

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

    def _follow(self) -> None:
        for index in (*self._sized.geoms.tolist(), *self._surfaces):
            if self._is_reshaped(index):
                raise UnsupportedError(
                    f"geom {self.scene.description.label(index)} has a shape override of another kind; "
                    "make the backend after that override, and exclude the geom from its scene"
                )
        sizes = np.zeros((len(self._sized.geoms), self.num_envs, 3), np.float32)
        for size, index in zip(sizes, self._sized.geoms.tolist(), strict=True):
            overridden = self._geoms[index].get_size_override(self._data).reshape(self.num_envs, -1)
            size[:, : overridden.shape[1]] = overridden
        self._sized.follow({"size": torch.from_numpy(sizes).transpose(0, 1)})
        if self._surfaces:
            chosen = [ids[self._geoms[at].get_mesh_variant_override(self._data)] for at, ids in self._surfaces.items()]
            self._varied.follow({"surface": torch.from_numpy(np.reshape(chosen, (-1, self.num_envs)).T)})

    def poses(self, *modules: Module) -> TensorDict:
        self._follow()
        return super().poses(*modules)

    def read_poses(self, bodies: Array, out: Array) -> None:
        if len(bodies):
            # A step, and setting a joint, leave the poses of before.
            self._model.forward_kinematic(self._data)
            out[:] = self._model.get_link_poses(self._data, (bodies - 1).tolist()).reshape(out.shape)[..., FROM_XYZW]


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
