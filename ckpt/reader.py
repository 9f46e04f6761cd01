"""Verified reads. No byte leaves here before its chunk has matched the manifest's checksum."""

import contextlib
import errno
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import xxhash

from keepstep.ckpt import arrays, manifest, shard
from keepstep.ckpt.arrays import Bytes
from keepstep.errors import DamagedError
from keepstep.wire.messages import Shard

_THREADS = 4


class Span(msgspec.Struct, gc=False):
    """Bytes of a shard's data, and the address that they go to."""

    rank: int
    at: int
    size_bytes: int
    address: int


class Reader:
    """Raises `DamagedError` for what is wrong with the files, and `OSError` for what may pass."""

    def __init__(self, folder: Path, manifest_xxh3: str | None) -> None:
        self.folder = folder
        path = folder / manifest.FILE_NAME
        with open(self._open(path, os.O_RDONLY), "rb") as file:
            self.manifest = manifest.parse(file.read(), path, manifest_xxh3)
        self._headers: dict[int, shard.Header] = {}
        self._pool = ThreadPoolExecutor(_THREADS)
        self._local = threading.local()
        self._direct = os.O_DIRECT

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def header(self, rank: int) -> shard.Header:
        if rank not in self._headers:
            file = self.manifest.shards[rank]
            path = self.folder / file.path
            with open(self._open(path, os.O_RDONLY), "rb") as stream:
                if (size_bytes := os.fstat(stream.fileno()).st_size) != file.size_bytes:
                    raise DamagedError(
                        f"{path} has {size_bytes:,} bytes, and should have {file.size_bytes:,}"
                    )
                data = stream.read(file.header_bytes)
            if xxhash.xxh3_64_hexdigest(data) != file.header_xxh3:
                raise DamagedError(f"{path}: its header fails its checksum")
            self._headers[rank] = shard.decode(data, path)
        return self._headers[rank]

    def read(self, spans: Iterable[Span]) -> None:
        """Reads each chunk that any span touches, once."""
        work: dict[int, dict[int, list[tuple[int, int, int]]]] = defaultdict(dict)
        for span in spans:
            file, chunks = self.manifest.shards[span.rank], work[span.rank]
            at, left, address = file.header_bytes + span.at, span.size_bytes, span.address
            if span.at < 0 or at + left > file.size_bytes:
                raise DamagedError(f"{self.folder / file.path}: its header points past its end")
            while left > 0:
                chunk, within = divmod(at, file.chunk_bytes)
                size_bytes = min(left, file.chunk_bytes - within)
                chunks.setdefault(chunk, []).append((address, within, size_bytes))
                at, left, address = at + size_bytes, left - size_bytes, address + size_bytes
        for rank, chunks in work.items():
            self._read_shard(self.manifest.shards[rank], chunks)

    def _read_shard(self, file: Shard, chunks: dict[int, list[tuple[int, int, int]]]) -> None:
        fd = self._open_fast(self.folder / file.path)
        jobs = [self._pool.submit(self._read_chunk, fd, file, *c) for c in sorted(chunks.items())]
        try:
            for job in jobs:
                job.result()
        finally:
            # No thread may still write to the caller's memory, or read the descriptor.
            for job in [job for job in jobs if not job.cancel()]:
                job.exception()
            os.close(fd)

    def _read_chunk(
        self, fd: int, file: Shard, index: int, targets: list[tuple[int, int, int]]
    ) -> None:
        at, path = index * file.chunk_bytes, self.folder / file.path
        chunk, done = self._scratch(min(file.chunk_bytes, file.size_bytes - at)), 0
        try:
            while done < len(chunk):
                if not (count := os.preadv(fd, [chunk[done:].data], at + done)):
                    raise DamagedError(f"{path} ends after {at + done:,} bytes")
                done += count
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if xxhash.xxh3_64_hexdigest(chunk.data) != file.xxh3[index]:
            raise DamagedError(f"{path}: chunk {index}, from byte {at:,}, fails its checksum")
        start = chunk.ctypes.data
        arrays.move([(address, start + within, size) for address, within, size in targets])

    def _scratch(self, size_bytes: int) -> Bytes:
        """This thread's own, aligned as O_DIRECT needs."""
        if len(getattr(self._local, "scratch", ())) < size_bytes:
            self._local.scratch = np.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), "u1")
        scratch: Bytes = self._local.scratch
        return scratch[:size_bytes]

    def _open_fast(self, path: Path) -> int:
        fd = None
        try:
            fd = self._open(path, os.O_RDONLY | self._direct)
            if self._direct:
                os.preadv(fd, [self._scratch(shard.BLOCK_BYTES).data], 0)
        except OSError as error:
            if fd is not None:
                os.close(fd)
            if not (self._direct and error.errno in (errno.EINVAL, errno.ENOTSUP)):
                raise
            self._direct = 0
            return self._open(path, os.O_RDONLY)
        return fd

    def _open(self, path: Path, flags: int) -> int:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, flags)
        # A node that cannot see the run at all says nothing against the checkpoint. Listing also
        # clears NFS's memory of a failed lookup.
        os.listdir(self.folder.parent)
        try:
            os.listdir(self.folder)
            os.listdir(path.parent)
            return os.open(path, flags)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
