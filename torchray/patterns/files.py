"""What the readers of pattern files share."""

import os
from pathlib import Path

from torchray.errors import TorchrayError

FilePath = str | os.PathLike[str]
# Livox's tables are about 20 MB.
MAX_BYTES = 256 * 2**20


def existing(path: FilePath) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise TorchrayError(f"there is no file {file}")
    if file.stat().st_size > MAX_BYTES:
        raise TorchrayError(f"{file} has {file.stat().st_size:,} bytes; a pattern file may have {MAX_BYTES:,}")
    return file
