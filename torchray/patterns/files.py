"""What the readers of pattern files share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchray import checks
from torchray.errors import TorchrayError, UnsupportedError

FilePath = str | os.PathLike[str]


@contextmanager
def reading(path: FilePath, max_bytes: int) -> Iterator[Path]:
    """Names the file in whatever goes wrong."""
    file = checks.path(path)
    if not os.path.isfile(file):
        raise TorchrayError(f"there is no file {file!s:.300}")
    try:
        if file.stat().st_size > max_bytes:
            raise UnsupportedError(f"it has {file.stat().st_size:,} bytes, and the limit is {max_bytes:,}")
        yield file
    except TorchrayError as error:
        raise type(error)(f"{file}: {error}") from None
    except OSError as error:
        raise TorchrayError(f"cannot read {file}: {error.strerror}") from None
