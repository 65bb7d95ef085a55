"""`Recorder`: frames on disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from torchray import archives, checks
from torchray.checks import Array
from torchray.contract import Frame
from torchray.errors import TorchrayError, UnsupportedError
from torchray.runtime.hooks import Event, Hooks

VERSION = 1
_PATTERN = "frame-*.npz"


class Recorder:
    """Saves each `every`-th frame to its own .npz file in a folder. A nested key is joined with "/"."""

    def __init__(self, folder: str | os.PathLike[str], hooks: Hooks, *, every: int = 1) -> None:
        self.folder = checks.path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TorchrayError(f"cannot record to {self.folder}: {error.strerror}") from None
        if any(self.folder.glob(_PATTERN)):
            raise TorchrayError(f"{self.folder} already holds a recording; choose another folder")
        self._last = -1
        hooks.add(Event.POST_STEP, self._save, every=every)

    def _save(self, frame: Frame) -> None:
        arrays = {
            "outputs/" + (key if isinstance(key, str) else "/".join(key)): array
            for key, array in frame.to_host().items()
        }
        file = self.folder / f"frame-{frame.frame_id:09}.npz"
        if file.exists() or frame.frame_id <= self._last:
            raise TorchrayError(f"{self.folder} holds another ring's frames; give each its own recorder and folder")
        archives.write(file, {"version": VERSION, "frame_id": frame.frame_id, **arrays})
        self._last = frame.frame_id

    @staticmethod
    def read(folder: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        """Each recorded frame's id and arrays, in order."""
        files = sorted(checks.path(folder).glob(_PATTERN))
        if not files:
            raise TorchrayError(f"{folder} holds no recording")
        return map(_load, files)


def _load(file: Path) -> tuple[int, dict[str, Array]]:
    try:
        arrays = archives.read(file)
        version, frame_id = int(arrays.pop("version")), int(arrays.pop("frame_id"))
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise TorchrayError(f"{file} is no recorded frame: {error}") from None
    if version > VERSION:
        raise UnsupportedError(f"{file} is in format {version}; upgrade torchray to read it")
    return frame_id, {name.removeprefix("outputs/"): array for name, array in arrays.items()}
