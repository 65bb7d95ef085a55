"""Descriptions from MuJoCo, which is imported only when this module is."""

import os
from typing import Any

import mujoco
import numpy as np

from torchray import limits
from torchray.assets.addresses import Folders
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.description import Attachment, Camera, Description
from torchray.scene.model_files import load_spec
from torchray.scene.surfaces import HeightField, Mesh, Rope

LAST_GROUP = 5
URDF_NOTE = (
    "MuJoCo welds a URDF's base to the world and merges its fixed links; "
    "for a mobile robot use Scene.from_mujoco(path, floating_base=True)"
)


def compile_model(source: Any, *, keep_links: bool = False, folders: Folders = ()) -> Any:
    if isinstance(source, mujoco.MjModel):
        return source
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise TorchrayError(f"expected an MjModel, an MjSpec or a file's path; got {type(source).__name__}")
    spec = source.copy() if isinstance(source, mujoco.MjSpec) else load_spec(source, folders)
    limits.check("the model", sum(field.nrow * field.ncol for field in spec.hfields), "heights")
    if keep_links:
        spec.compiler.fusestatic = False
    try:
        return spec.compile()
    except ValueError as error:
        raise TorchrayError(f"MuJoCo cannot compile the model: {str(error).strip()}") from None


def describe_model(model: Any) -> tuple[Description, Array]:
    """The description, and which geoms are visible. Flexes follow the geoms."""
    limits.check("the model", model.nmeshface, "triangles")
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    if model.nflex:
        mujoco.mj_comPos(model, data)
        mujoco.mj_flex(model, data)
    # body_weldid would not do: MuJoCo 3 counts mocap bodies as welded to the world.
    static = (model.body_jntnum == 0) & (model.body_mocapid < 0)
    for body in range(1, model.nbody):
        static[body] &= static[model.body_parentid[body]]
    kinds = [mujoco.mjtGeom(int(kind)).name.removeprefix("mjGEOM_").lower() for kind in model.geom_type]
    assets = [(kind, int(index)) for kind, index in zip(kinds, model.geom_dataid, strict=True)]
    meshes = [("mesh", index) for index in range(model.nmesh)]
    fields = [("hfield", index) for index in range(model.nhfield)]
    surfaces: dict[tuple[str, int], Any] = {asset: surface_of(model, *asset) for asset in {*assets, *meshes, *fields}}

    def with_flexes(values: Array, row: Any) -> Array:
        return np.concatenate([values, np.broadcast_to(row, (model.nflex, *values.shape[1:]))])

    description = Description(
        kind=(*kinds, *["flex"] * model.nflex),
        size=with_flexes(model.geom_size, 0),
        pos=with_flexes(model.geom_pos, 0),
        quat=with_flexes(model.geom_quat, (1, 0, 0, 0)),
        body=with_flexes(model.geom_bodyid, 0),
        group=with_flexes(model.geom_group, model.flex_group).clip(0, LAST_GROUP),
        surface=(*(surfaces[asset] for asset in assets), *[None] * model.nflex),
        geom_names=_names(model, "GEOM", model.ngeom) + _names(model, "FLEX", model.nflex),
        body_names=_names(model, "BODY", model.nbody),
        body_parent=model.body_parentid.copy(),
        body_static=static,
        body_pos=data.xpos.copy(),
        body_quat=data.xquat.copy(),
        meshes=tuple(surfaces[mesh] for mesh in meshes),
        fields=tuple(surfaces[field] for field in fields),
        flexes={model.ngeom + flex: _flex(model, data, flex) for flex in range(model.nflex)},
        sites={name: _attachment(model.site(name)) for name in _names(model, "SITE", model.nsite) if name},
        cameras={name: _camera(model, name) for name in _names(model, "CAMERA", model.ncam) if name},
    )
    return description, with_flexes(visible_geoms(model), True)


def visible_geoms(model: Any) -> Array:
    alpha, has_material = model.geom_rgba[:, 3].copy(), model.geom_matid >= 0
    alpha[has_material] = model.mat_rgba[model.geom_matid[has_material], 3]
    visible: Array = alpha != 0
    return visible


def _names(model: Any, kind: str, count: int) -> tuple[str, ...]:
    return tuple(_name(model, kind, index) for index in range(count))


def _name(model: Any, kind: str, index: int) -> str:
    try:
        return mujoco.mj_id2name(model, getattr(mujoco.mjtObj, f"mjOBJ_{kind}"), index) or ""
    except UnicodeDecodeError as error:
        raise TorchrayError(f"the {kind.lower()} name {error.object!r} is not UTF-8; save the model as UTF-8") from None


def surface_of(model: Any, kind: str, index: int) -> Any:
    """A `Mesh`, a `HeightField`, or None for other kinds."""
    if kind == "mesh":
        vertices = model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]]
        faces = model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]]
        return Mesh(vertices, faces, name=_name(model, "MESH", index))
    if kind == "hfield":
        half_x, half_y, elevation, base = model.hfield_size[index]
        return HeightField(model.hfield(index).data * elevation, half_size=(half_x, half_y), base=base)
    return None


def _flex(model: Any, data: Any, flex: int) -> Mesh | Rope:
    vertices = data.flexvert_xpos[model.flex_vertadr[flex] :][: model.flex_vertnum[flex]]
    if model.flex_dim[flex] == 3:
        return Mesh(
            vertices, model.flex_shell[model.flex_shelldataadr[flex] :][: 3 * model.flex_shellnum[flex]].reshape(-1, 3)
        )
    corners = model.flex_dim[flex] + 1
    elements = model.flex_elem[model.flex_elemdataadr[flex] :][: corners * model.flex_elemnum[flex]].reshape(
        -1, corners
    )
    if corners == 3:
        return Mesh(vertices, elements)
    return Rope(vertices.astype(np.float32), elements.astype(np.int32), float(model.flex_radius[flex]))


def _attachment(view: Any) -> Attachment:
    return Attachment(int(view.bodyid[0]), tuple(view.pos.tolist()), tuple(view.quat.tolist()))


def _camera(model: Any, name: str) -> Camera:
    i = model.camera(name).id
    return Camera(
        attachment=_attachment(model.camera(name)),
        mode=mujoco.mjtCamLight(int(model.cam_mode[i])).name.removeprefix("mjCAMLIGHT_").lower(),
        projection=mujoco.mjtProjection(int(model.cam_projection[i])).name.removeprefix("mjPROJ_").lower(),
        resolution=tuple(model.cam_resolution[i].tolist()),
        fovy_deg=float(model.cam_fovy[i]),
        sensor_size=tuple(model.cam_sensorsize[i].tolist()),
        intrinsic=tuple(model.cam_intrinsic[i].tolist()),
        # MuJoCo 3.11 has no such field.
        distortion=tuple(model.cam_distortion[i].tolist()) if hasattr(model, "cam_distortion") else (),
    )
