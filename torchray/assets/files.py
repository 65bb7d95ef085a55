"""What the readers of maps share: limits, and errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchray.errors import TorchrayError

# A binary STL file of the most triangles fits in the most bytes, and has the most vertices.
LIMITS = {"bytes": 2**29, "triangles": 10_000_000, "vertices": 30_000_000, "heights": 20_000_000}


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong. Parsers meet a damaged one with errors of every type."""
    try:
        check_file(file)
        yield
    except TorchrayError as error:
        raise type(error)(f"cannot read {file}: {error}") from None
    except Exception as error:
        raise TorchrayError(
            f"cannot read {file}: it is damaged, cut short or of another format ({error!r:.200}); export it again"
        ) from error


def check_file(file: Path, subject: str = "it") -> None:
    if not file.is_file():
        raise TorchrayError(f"{subject} is a folder" if file.is_dir() else f"{subject} does not exist")
    if not os.access(file, os.R_OK):
        raise TorchrayError(f"{subject} lacks the permission to be read")
    size = file.stat().st_size
    if not size:
        raise TorchrayError(f"{subject} is empty")
    check_limit(size, "bytes", subject)


def check_limit(count: int, unit: str, subject: str = "it") -> None:
    """Call it with what a header declares, before anything of that size is made."""
    if count > LIMITS[unit]:
        raise TorchrayError(f"{subject} has {count:,} {unit}, and the limit is {LIMITS[unit]:,}; simplify or crop it")
