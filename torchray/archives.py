"""Files of named arrays, in NumPy's .npz format. Reading never unpickles, and takes no more memory than the file."""

import math
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchray.checks import Array
from torchray.errors import TorchrayError

_LEAST_ENTRY_BYTES = 46


def write(file: Path, arrays: Mapping[str, Any], *, durable: bool = False) -> None:
    """Whatever fails, the file is the old one or the new one. If `durable`, that holds through a loss of power too."""
    target = Path(os.path.realpath(file))
    if target.exists() and not target.is_file():
        raise TorchrayError(f"cannot write {file}: it is a folder or a device; give the name of a file")
    part = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with part.open("xb") as stream:
            np.savez(stream, **arrays)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        part.replace(target)
    except OSError as error:
        raise TorchrayError(f"cannot write {file}: {error.strerror or error}") from None
    finally:
        if os.path.exists(part):
            part.unlink()


def read(file: Path) -> dict[str, Array]:
    """Its errors call the file "it", for the caller to name."""
    try:
        if not file.is_file():
            raise TorchrayError("it is a folder" if file.is_dir() else "it does not exist")
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                raise TorchrayError("it is compressed; unpack it, or write its arrays with numpy.savez")
            # A damaged length can swallow the directory's next entry, which zipfile would not notice.
            if any(len(member.comment + member.extra) >= _LEAST_ENTRY_BYTES for member in members):
                raise TorchrayError("its directory is damaged")
            if sum(member.file_size for member in members) > file.stat().st_size:
                raise TorchrayError("its arrays claim more bytes than it has")
            return {member.filename.removesuffix(".npy"): _array(archive, member) for member in members}
    except (TorchrayError, MemoryError):
        raise
    except Exception as error:  # zipfile and NumPy meet damage with errors of many types
        raise TorchrayError(f"it is damaged, cut short or of another format ({error!r:.200})") from None


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            raise TorchrayError(f"{member.filename!r:.80} is not in version 1 of the .npy format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in "biufc":
            raise TorchrayError(f"{member.filename!r:.80} holds {dtype}, and only numbers are read")
        if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise TorchrayError(f"{member.filename!r:.80} claims the shape {shape!s:.80}, which its bytes do not fill")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
