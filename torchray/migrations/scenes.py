"""Scenes of format 1."""

from typing import Any

from torchray.scene.description import Camera, Description


def upgrade_camera(camera: Camera) -> Camera:
    """Files and pickles had a flag for "orthographic" in the projection's place."""
    stored: object = camera.projection
    if isinstance(stored, bool):
        return camera._replace(projection="orthographic" if stored else "perspective")
    return camera


def _set_state(description: Description, state: dict[str, Any]) -> None:
    vars(description).update(state, cameras={name: upgrade_camera(one) for name, one in state["cameras"].items()})


def install() -> None:
    Description.__setstate__ = _set_state  # type: ignore[attr-defined]
