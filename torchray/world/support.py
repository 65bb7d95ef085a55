"""The capabilities of torchray's own kernels."""

import sys

import torch

from torchray import checks, ops
from torchray.contract import CAPABILITIES, Capabilities, Capability, Support
from torchray.scene.description import KINDS
from torchray.scene.scene import Scene, require_scene

EXACT, APPROXIMATE, UNSUPPORTED, UNKNOWN = Support


def capabilities(scene: Scene, *, device: torch.device | str = "cpu", kernel: str = "auto") -> Capabilities:
    """What torchray can do for this scene on this device."""
    place = torch.device(device)
    backend = ops.kernel_for(checks.choice("kernel", kernel, ops.KERNELS), place.type)
    # The meta device only has shapes, and those are the same everywhere.
    if place.type not in (*ops.KERNEL_DEVICES[backend], "meta"):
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
        "normal": (EXACT, "that of the surface hit"),
        "geom_id": (EXACT, "the scene's own ids"),
        "body_id": (EXACT, "the scene's own ids"),
        "per_env_geometry_size": (UNSUPPORTED, "no geom is variable; declare some with scene.with_variables(geoms=)"),
        "dynamic_hfield": (UNSUPPORTED, "no heights are variable; declare some with scene.with_variables(heights=)"),
    }
    if description.proxy:
        entries |= dict.fromkeys(
            ("native_geometry", "normal"), (APPROXIMATE, "the scene is a proxy of the simulator's")
        )
        entries |= dict.fromkeys(("geom_id", "body_id"), (UNSUPPORTED, "a proxy's ids are not the simulator's"))
    for geom in scene.selection.nonzero()[0].tolist():
        if description.kind[geom] not in KINDS:
            entries["native_geometry"] = UNSUPPORTED, description.refusal(geom)
            break
    if variables is not None and variables.geoms:
        entries["per_env_geometry_size"] = EXACT, "for the geoms declared variable"
    if variables is not None and variables.fields:
        entries["dynamic_hfield"] = EXACT, "for the height fields declared variable"
    return entries
