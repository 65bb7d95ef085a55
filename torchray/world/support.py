"""The capabilities of torchray's own kernels."""

import sys

import torch

from torchray import checks
from torchray.contract import CAPABILITIES, Capabilities, Capability, Support
from torchray.kernels import KERNEL_DEVICES, KERNELS, kernel_for
from torchray.scene.description import KINDS
from torchray.scene.scene import Scene, require_scene

EXACT, APPROXIMATE, UNSUPPORTED, UNKNOWN = Support
_DECLARED = {
    "per_env_geometry_size": ("geoms", "geoms"),
    "dynamic_hfield": ("heights", "heights"),
    "per_env_hfield": ("heights", "heights"),
    "deformable_mesh": ("vertices", "vertices"),
}


def capabilities(scene: Scene, *, device: torch.device | str = "cpu", kernel: str = "auto") -> Capabilities:
    """What torchray can do for this scene on this device."""
    place = torch.device(device)
    backend = kernel_for(checks.choice("kernel", kernel, KERNELS), place.type)
    # The meta device only has shapes, and those are the same everywhere.
    if place.type not in (*KERNEL_DEVICES[backend], "meta"):
        verdict = Capability(UNSUPPORTED, f"the {backend} kernel does not run on {place.type}; use cpu or cuda")
        if backend == "reference":
            verdict = Capability(UNKNOWN, f"the reference kernel is untested on {place.type}; use cpu or cuda")
        return Capabilities(dict.fromkeys(CAPABILITIES, verdict), backend=backend, device=str(place))
    entries = {
        "pose_sync": (EXACT, "body poses are read in place at every call"),
        "static_map": (EXACT, "static geoms are stored once, in one tree"),
        "per_env_rays": (EXACT, "rays may differ between environments"),
        "rigid_mesh": (EXACT, "every triangle, watertight"),
        "hfield": (EXACT, "MuJoCo's triangles, sides and base"),
        "selected_rows": (EXACT, "other rows are neither traced nor written"),
        "device_output": (EXACT, "results stay on the device"),
        "same_process_zero_copy": (EXACT, "a frame's tensors are its slot's memory"),
        "cuda_ipc": (EXACT, "slots are shared through torch.multiprocessing")
        if place.type == "cuda" and sys.platform == "linux"
        else (UNSUPPORTED, "it needs a CUDA device on Linux; on the CPU, frames go through shared memory"),
        **_of_scene(require_scene(scene)),
    }
    native = scene.description.native
    if native is not None:
        backend = native.name
        refused = {name: entries[name] for name in ["native_geometry"] if entries[name][0] is UNSUPPORTED}
        entries |= {**native.differences, **refused}
    named = {f"raycast.{name}": Capability(*entry) for name, entry in entries.items()}
    return Capabilities(named, backend=backend, device=str(place))


def _of_scene(scene: Scene) -> dict[str, tuple[Support, str]]:
    description, variables = scene.description, scene.variables
    entries = {
        "native_geometry": (EXACT, "rays meet the scene's own shapes"),
        "flex": (EXACT, "a cloth's triangles, a solid's shell and a rope's capsules, as mj_rayFlex has them"),
        "normal": (EXACT, "that of the surface hit"),
        "geom_id": (EXACT, "the scene's own ids"),
        "body_id": (EXACT, "the scene's own ids"),
    }
    for name, (role, what) in _DECLARED.items():
        entries[name] = UNSUPPORTED, f"no {what} are variable; declare some with scene.with_variables({role}=)"
        if variables is not None and variables.followed:
            entries[name] = EXACT, "the simulator's are followed, or refused by name"
        elif variables is not None and getattr(
            variables, {"heights": "fields", "vertices": "deformed"}.get(role, role)
        ):
            entries[name] = EXACT, f"for the {what} declared variable"
    if description.proxy:
        entries |= dict.fromkeys(
            ("native_geometry", "normal"), (APPROXIMATE, "the scene is a proxy of the simulator's")
        )
        entries |= dict.fromkeys(("geom_id", "body_id"), (UNSUPPORTED, "a proxy's ids are not the simulator's"))
    for geom in scene.selection.nonzero()[0].tolist():
        if description.kind[geom] not in KINDS and (variables is None or geom not in variables.deformed):
            entries["native_geometry"] = UNSUPPORTED, description.refusal(geom)
            if description.kind[geom] == "flex":
                entries["flex"] = entries["native_geometry"]
            break
    return entries
