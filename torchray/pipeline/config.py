"""Settings as plain JSON values, and back. An object is a dict of its arguments, with its "type"."""

import dataclasses
import inspect
import math
import pkgutil
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchray import checks, nn, patterns
from torchray.errors import TorchrayError, UnsupportedError
from torchray.nn.stage import is_plain
from torchray.scene.scene import Scene, require_scene
from torchray.scene.selection import by_mesh
from torchray.sensors.lens import Pinhole
from torchray.sensors.mount import Mount
from torchray.sensors.orthographic import Orthographic
from torchray.sensors.randomization import Randomization
from torchray.sensors.rangers import hc_sr04, vl53l8cx
from torchray.sensors.sensor import Sensor
from torchray.settings import Configured, arguments, is_ours, plain

VERSION = 1
# Entries that are no arguments: the order of the others, since YAML's writers sort them; and a number that objects
# have in common if they are one.
ORDER, SHARED = "_order", "_shared"
# What a config may call that is no module. Those that read files are left out.
_MAKERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(patterns, name) for name in patterns.__all__ if not name.startswith("read_")},
    **{
        f"Pinhole.{name}": getattr(Pinhole, name)
        for name in ("from_fov", "from_aperture", "from_matrix", "from_camera")
    },
    **{f"Mount.{name}": getattr(Mount, name) for name in ("from_site", "from_camera", "from_origin")},
    "Pinhole": Pinhole,
    "Orthographic": Orthographic,
    "Orthographic.from_camera": Orthographic.from_camera,
    "hc_sr04": hc_sr04,
    "vl53l8cx": vl53l8cx,
    "Randomization": Randomization,
    "d435": nn.d435,
    "float": lambda value: float(value),
    "OrderedDict": lambda **layers: OrderedDict(layers),
    "array": lambda values, dtype: np.array(values, dtype),
    "tensor": lambda values, dtype="float32": torch.tensor(values, dtype=getattr(torch, str(dtype), dtype)),
    "Parameter": lambda values, dtype="float32": Parameter(_MAKERS["tensor"](values, dtype)),
}


def document(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """With its target, Hydra's `instantiate(config, scene=scene)` calls `from_config`."""
    written = _object(kind, settings)
    _number_shared(written)
    return {"_target_": "torchray.from_config", "version": VERSION, **written}


def _number_shared(config: dict[str, Any]) -> None:
    """From the identities of all that has weights to small numbers, for those that stand in several places."""

    def marked(value: Any) -> Iterator[dict[str, Any]]:
        if isinstance(value, dict) and SHARED in value:
            yield value
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from marked(item)

    entries = list(marked(config))
    repeated = [identity for identity, count in Counter(entry[SHARED] for entry in entries).items() if count > 1]
    for entry in entries:
        if (identity := entry.pop(SHARED)) in repeated:
            entry[SHARED] = repeated.index(identity)


def from_config(config: Mapping[str, Any] | None = None, scene: Scene | None = None, **changes: Any) -> Any:
    """Build on `scene` what `config()` describes. `changes` replace its entries, such as `num_envs`."""
    if config is not None and not isinstance(config, Mapping):
        raise TorchrayError(f"expected a config, the dict that config() gives, and then a scene; got {config!r:.200}")
    entries = {name: value for name, value in plain({**(config or {}), **changes}).items() if not name.startswith("_")}
    version = checks.whole("a config's version", entries.pop("version", VERSION), least=1)
    if version > VERSION:
        raise UnsupportedError(f"this config is in format {version}; upgrade torchray to load it")
    return _build({"type": "Pipeline", **entries}, require_scene(scene), entries.get("num_envs"), {})


def _object(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    for name in settings.keys() & {"type", ORDER, SHARED}:
        raise UnsupportedError(f"a config keeps the name {name!r} for itself, and {kind.__name__} uses it; rename that")
    return {"type": _name_of(kind), **{key: _entry(value, kind, key) for key, value in settings.items()}}


def _entry(value: Any, kind: type, key: str) -> Any:
    written = _written(value, kind, key)
    has_weights = isinstance(value, Parameter) or (isinstance(value, Module) and list(value.parameters()))
    return written | {SHARED: id(value)} if has_weights and not isinstance(value, Sensor | Mount) else written


def _ordered(written: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return written if list(names) == sorted(names) else written | {ORDER: list(names)}


def _written(value: Any, kind: type, key: str) -> Any:
    # Our classes take lists as well, and only a mount tells them from tensors.
    if isinstance(value, Tensor) and (kind is Mount or not is_ours(kind)):
        dtype = {} if value.dtype == torch.float32 else {"dtype": str(value.dtype).removeprefix("torch.")}
        return {
            "type": "Parameter" if isinstance(value, Parameter) else "tensor",
            "values": _written(value.tolist(), kind, key),
            **dtype,
        }
    if isinstance(value, np.ndarray) and not is_ours(kind):
        return {"type": "array", "values": _written(value.tolist(), kind, key), "dtype": value.dtype.name}
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Sequence):
        return [_entry(item, kind, key) for item in value]
    if isinstance(value, Mapping) and "type" not in value and all(isinstance(name, str) for name in value):
        written = {name: _entry(item, kind, key) for name, item in value.items()}
        return written if is_ours(kind) else _ordered(written, value)
    if isinstance(value, Scene):
        return _selection(value) | value.appearance.plain()
    if isinstance(value, nn.Branch):
        return _ordered(_object(nn.Branch, value.branches), value.branches)
    if isinstance(value, Sensor):
        return _object(type(value), value.settings | ({"keys": value.renames()} if value.renames() else {}))
    if isinstance(value, Configured):
        return _object(type(value), value.settings)
    if isinstance(value, Pinhole | Orthographic | Randomization):
        return _object(type(value), dataclasses.asdict(value))
    if isinstance(value, patterns.Beams):
        return {"type": value.recipe[0], **value.recipe[1]} if value.recipe else _object(patterns.Beams, value.settings)
    if type(value) is torch.nn.Sequential:
        named = {name: part for name, part in value.named_modules(remove_duplicate=False) if name and "." not in name}
        if all(name.isdigit() for name in named):
            return _object(torch.nn.Sequential, {"args": list(value)})
        layers = _ordered(_object(OrderedDict, named), named) | {"type": "OrderedDict"}
        return {"type": _name_of(torch.nn.Sequential), "args": [layers]}
    if isinstance(value, Module):
        return _object(type(value), _settings_of(value))
    raise UnsupportedError(
        f"{kind.__name__}'s {key} is a {type(value).__name__}, which a config cannot hold; use numbers, text and lists"
    )


def _settings_of(module: Module) -> dict[str, Any]:
    """A plain module does not record its arguments, but most keep them under the same names."""
    kind, named = type(module), (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = (part for part in list(inspect.signature(kind.__init__).parameters.values())[1:] if part.kind in named)
    settings = {}
    for part in parameters:
        value = getattr(module, part.name, part.default)
        # Such as a layer's bias, which is asked for with a flag.
        is_flag = isinstance(part.default, bool) and not isinstance(value, bool)
        if value is not part.default:
            settings[part.name] = value is not None if is_flag else value

    def summary(of: Module) -> Any:
        own = {name: x.tolist() if isinstance(x, Tensor | np.ndarray) else x for name, x in vars(of).items()}
        own = {name: repr(x) for name, x in own.items() if is_plain(x) and name != "training"}
        return repr(of), own, {name: x.shape for name, x in of.state_dict().items()}

    if not any(value is inspect.Parameter.empty for value in settings.values()):
        with torch.random.fork_rng([]):
            try:
                if summary(kind(**settings)) == summary(module):
                    return settings
            except TypeError:
                pass
    raise UnsupportedError(
        f"a config cannot tell how {kind.__name__} was built; keep each of its arguments as an attribute of that name, "
        "or make it an nn.Stage, which records them"
    )


def _selection(scene: Scene) -> dict[str, Any]:
    """Arguments of `select`, by group and body where they can be, so that they hold on another terrain too."""
    tables, chosen = scene.description, scene.selection
    if not chosen.any():
        return {"geoms": []}
    in_groups = np.isin(tables.group, tables.group[chosen])
    bodies = np.setdiff1d(tables.body[in_groups], tables.body[chosen]).tolist()
    meshes, geoms = by_mesh(tables, in_groups & ~chosen & ~np.isin(tables.body, bodies), chosen)
    selection = {
        "groups": [] if in_groups.all() else np.unique(tables.group[chosen]).tolist(),
        "exclude_bodies": [tables.body_names[body] or body for body in bodies],
        "exclude_geoms": geoms,
        "exclude_meshes": meshes,
    }
    return {name: values for name, values in selection.items() if values}


def _seen(scene: Scene, settings: Mapping[str, Any]) -> Scene:
    appearance = scene.appearance.with_plain(settings, scene.geom_names)
    selection = {name: value for name, value in settings.items() if name not in appearance._fields}
    return Scene(scene.encoding, scene.selection, scene.variables, appearance).select(**selection)


def _build(value: Any, scene: Scene, envs: int | None, shared: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return [_build(item, scene, envs, shared) for item in value]
    if not isinstance(value, Mapping):
        return value
    if SHARED in value:
        own, number = (
            {name: item for name, item in value.items() if name != SHARED},
            checks.whole(SHARED, value[SHARED]),
        )
        if number not in shared:
            shared[number] = own, _build(own, scene, envs, shared)
        if shared[number][0] != own:
            raise TorchrayError(f"the config's objects with {SHARED}: {number} are one, but differ; make them equal")
        return shared[number][1]
    names = dict.fromkeys(name for name in (*value.get(ORDER, ()), *value) if name in value)
    settings = {name: _build(value[name], scene, envs, shared) for name in names if name not in ("type", ORDER)}
    if "_target_" in value:
        raise TorchrayError(f"{value['_target_']} is named by a _target_, which is Hydra's; here its key is 'type'")
    if "type" not in value:
        return settings
    make = _MAKERS.get(value["type"]) or _module_class(value["type"])
    try:
        if is_sensor := make in (hc_sr04, vl53l8cx) or (isinstance(make, type) and issubclass(make, Sensor)):
            settings |= {"num_envs": envs} if settings.get("num_envs") is not None and envs is not None else {}
        if is_sensor or value["type"] in ("Pinhole.from_camera", "Orthographic.from_camera"):
            settings["scene"] = _seen(scene, settings.get("scene") or {})
        args, kwargs = arguments(make, settings)
        return make(*args, **kwargs)
    except TypeError as error:
        raise TorchrayError(f"the config's {value['type']} cannot be built: {error}") from None


def _module_class(name: Any) -> type[Module]:
    """Ours by their names, and others as "package.module:Class". Nothing but a module is ever constructed."""

    def known(kind: type[Module] = Module) -> Iterator[type[Module]]:
        for child in kind.__subclasses__():
            yield child
            yield from known(child)

    # By their own names first, which also finds those that no import does.
    classes = {_name_of(kind): kind for kind in known()}
    if name in classes:
        return classes[name]
    if not isinstance(name, str) or not {".", ":"} & set(name):
        raise checks.unknown_name(
            "type", str(name), [*nn.__all__, *_MAKERS, "DepthCamera", "Lidar", "HeightScan", "Mount"]
        )
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TorchrayError(f"the config's {name} cannot be imported: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Module)):
        raise TorchrayError(f"the config's {name} is no torch.nn.Module")
    return kind


def _name_of(kind: type) -> str:
    return kind.__name__ if is_ours(kind) else f"{kind.__module__}:{kind.__qualname__}"
