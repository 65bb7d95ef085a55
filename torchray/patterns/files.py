"""What the readers of pattern files share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchray import checks, limits
from torchray.errors import TorchrayError

FilePath = str | os.PathLike[str]


@contextmanager
def reading(path: FilePath, max_bytes: int) -> Iterator[Path]:
    """Names the file in whatever goes wrong."""
    file = checks.path(path)
    if not os.path.isfile(file):
        raise TorchrayError(f"there is no file {file!s:.300}")
    try:
        limits.check_bytes("it", file.stat().st_size, max_bytes)
        yield file
    except TorchrayError as error:
        raise type(error)(f"{file}: {error}") from None
    except OSError as error:
        raise TorchrayError(f"cannot read {file}: {error.strerror}") from None
