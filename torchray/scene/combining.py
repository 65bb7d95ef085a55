"""Two descriptions as one."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchray import rotations
from torchray.assets.graph import turn
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.description import Attachment, Description
from torchray.scene.surfaces import Mesh, Rope


def combined(first: Description, second: Description, prefix: str, pos: Array, quat: Array) -> Description:
    """The first keeps its ids. The second's world lies at `pos` and `quat` in the first's."""
    rotation, geoms = turn(quat), len(first.kind)
    ids = np.r_[0, np.arange(1, len(second.body_names)) + len(first.body_names) - 1]

    def moved(places: Array, turns: Array) -> tuple[Array, Array]:
        return places @ rotation.T + pos, rotations.multiply(torch.from_numpy(quat), torch.from_numpy(turns)).numpy()

    def names(kind: str, own: tuple[str, ...], added: tuple[str, ...]) -> tuple[str, ...]:
        both = (*own, *(name and prefix + name for name in added))
        for name, times in Counter(filter(None, both)).items():
            if times > 1:
                raise TorchrayError(f"both scenes have the {kind} {name!r}; tell them apart, as with prefix='second/'")
        return both

    def attached(to: Attachment) -> Attachment:
        if to.body:
            return to._replace(body=int(ids[to.body]))
        return Attachment(0, *(tuple(part.tolist()) for part in moved(np.array(to.pos), np.array(to.quat, float))))

    def flex(rest: Mesh | Rope) -> Mesh | Rope:
        if isinstance(rest, Rope):
            return rest._replace(vertices=(rest.vertices @ rotation.T + pos).astype(np.float32))
        return Mesh(rest.vertices.numpy() @ rotation.T + pos, rest.faces)

    names("site", tuple(first.sites), tuple(second.sites))
    names("camera", tuple(first.cameras), tuple(second.cameras))
    # A flex's vertices are in the world, so they move and its geom does not.
    loose = ((second.body == 0) & (np.array(second.kind, str) != "flex"))[:, None]
    geom_pos, geom_quat = moved(second.pos, second.quat)
    body_pos, body_quat = moved(second.body_pos[1:], second.body_quat[1:])
    added = {
        "size": second.size,
        "pos": np.where(loose, geom_pos, second.pos),
        "quat": np.where(loose, geom_quat, second.quat),
        "body": ids[second.body],
        "group": second.group,
        "body_parent": ids[second.body_parent[1:]],
        "body_static": second.body_static[1:],
        "body_pos": body_pos,
        "body_quat": body_quat,
    }
    tables: dict[str, Any] = {name: np.concatenate([getattr(first, name), rows]) for name, rows in added.items()}
    cameras = {prefix + name: one._replace(attachment=attached(one.attachment)) for name, one in second.cameras.items()}
    return replace(
        first,
        **tables,
        kind=first.kind + second.kind,
        surface=first.surface + second.surface,
        geom_names=names("geom", first.geom_names, second.geom_names),
        body_names=names("body", first.body_names, second.body_names[1:]),
        meshes=tuple(dict.fromkeys(first.meshes + second.meshes)),
        fields=first.fields + second.fields,
        proxy=first.proxy or second.proxy,
        note=first.note or second.note,
        sites=first.sites | {prefix + name: attached(site) for name, site in second.sites.items()},
        cameras=first.cameras | cameras,
        flexes=first.flexes | {geoms + geom: flex(rest) for geom, rest in second.flexes.items()},
    )
