"""What a backend can do for a scene on a device, and how well."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from torchray import checks
from torchray.errors import UnsupportedError

CAPABILITIES = tuple(
    f"raycast.{name}"
    for name in (
        "native_geometry",
        "pose_sync",
        "static_map",
        "per_env_rays",
        "rigid_mesh",
        "hfield",
        "dynamic_hfield",
        "geom_id",
        "body_id",
        "normal",
        "selected_rows",
        "device_output",
        "same_process_zero_copy",
        "cuda_ipc",
        "per_env_geometry_size",
        "per_env_hfield",
        "deformable_mesh",
        "flex",
    )
)


class Support(StrEnum):
    EXACT = "exact"
    APPROXIMATE = "approximate"
    UNSUPPORTED = "unsupported"
    UNKNOWN = "unknown"


class Capability(NamedTuple):
    support: Support
    reason: str


class Capabilities(Mapping[str, Capability]):
    """An entry for each of `CAPABILITIES`. What a backend does not declare is unknown."""

    def __init__(self, entries: Mapping[str, Capability], *, backend: str, device: str) -> None:
        self.backend, self.device = backend, device
        self._entries = dict.fromkeys(CAPABILITIES, Capability(Support.UNKNOWN, "the backend does not declare it"))
        for name, (support, reason) in entries.items():
            self._entries[checks.choice("a capability", name, CAPABILITIES)] = Capability(Support(support), reason)

    def require(self, *names: str, allow_approximate: Iterable[str] = ()) -> None:
        """Raise unless each is exact, or approximate and allowed to be."""
        allowed = allowed_approximations(allow_approximate)
        refusals = []
        for name in names:
            support, reason = self[checks.choice("a capability", name, CAPABILITIES)]
            if support is Support.APPROXIMATE and name not in allowed:
                refusals.append(f"{name} is approximate: {reason}. To accept that, put {name!r} in allow_approximate")
            elif support in (Support.UNSUPPORTED, Support.UNKNOWN):
                refusals.append(f"{name} is {support}: {reason}")
        if refusals:
            raise UnsupportedError(f"with {self.backend} on {self.device}, " + "; ".join(refusals))

    def __getitem__(self, name: str) -> Capability:
        if name not in self._entries:
            raise KeyError(f"there is no capability {name!r}; they are {', '.join(CAPABILITIES)}")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        rows = (f"  {name:31} {support:12} {reason}" for name, (support, reason) in self.items())
        return "\n".join([f"Capabilities of {self.backend} on {self.device}", *rows])


def allowed_approximations(names: Iterable[str]) -> tuple[str, ...]:
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(checks.choice("each of allow_approximate", name, CAPABILITIES) for name in listed)
