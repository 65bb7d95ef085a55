"""What all readers of files share: a limit on size, errors that name the file, and word of a long wait."""

import os
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from torchray import checks, limits
from torchray.errors import TorchrayError

T = TypeVar("T")
FilePath = str | os.PathLike[str]
QUIET_SECONDS = 3.0
_LFS = b"version https://git-lfs"


@contextmanager
def reading(path: FilePath, max_bytes: int = limits.LIMITS["bytes of a file"]) -> Iterator[Path]:
    """Names the file in whatever goes wrong. Parsers meet a damaged one with errors of every type."""
    file = checks.path(path)
    subject = f"cannot read {file!s:.500}"
    try:
        if not os.path.isfile(file):
            raise TorchrayError("it is a folder" if os.path.isdir(file) else "no file has that name")
        limits.check_bytes("it", file.stat().st_size, max_bytes)
        with file.open("rb") as stream:
            if stream.read(len(_LFS)) == _LFS:
                raise TorchrayError("it is only Git LFS's pointer to a file; fetch that with: git lfs pull")
        yield file
    except TorchrayError as error:
        raise type(error)(f"{subject}: {error}") from None
    except PermissionError as error:
        raise TorchrayError(f"{subject}: {error.strerror}") from None
    except Exception as error:
        raise TorchrayError(
            f"{subject}: it is damaged, cut short or of another format ({error!r:.200}); export it again"
        ) from error


def progress(items: Collection[T], what: str) -> Iterator[T]:
    """The items. If they take long, a line on standard error says every few seconds how many are done."""
    said = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - said >= QUIET_SECONDS:
            print(f"torchray: {done:,} of {len(items):,} {what}", file=sys.stderr, flush=True)
            said = time.monotonic()
        yield item
