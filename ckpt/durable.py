"""Small files that survive a power cut."""

import errno
import os
from pathlib import Path


def write_new(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Fails if the file exists. Quota errors may show only at fsync or close, so both count."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)
        raise


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            error.filename = str(path)
            raise
    finally:
        os.close(fd)


def explain(error: OSError, path: Path | str) -> str:
    """The file and the cause, without Python's `[Errno 28]`."""
    where = error.filename if isinstance(error.filename, str) else path
    return os.fsencode(f"{where}: {error.strerror or error}").decode(errors="replace")


def post_private(path: Path, data: bytes) -> None:
    """Replaces the file in one move, with one that only this user can read."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    write_new(draft, data, 0o600)
    draft.replace(path)
