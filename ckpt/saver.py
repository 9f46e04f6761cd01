"""One rank's part in a save: copy the state, and have it written when the coordinator says."""

import threading
import time
from collections.abc import Callable

import msgspec

from keepstep.ckpt import manifest, shard
from keepstep.ckpt.buffer import Buffer
from keepstep.ckpt.load import Labels
from keepstep.ckpt.shard import Layout
from keepstep.ckpt.tree import OWN_PREFIX, Capture, State
from keepstep.ckpt.world import World
from keepstep.ckpt.writer import Writer
from keepstep.errors import KeepstepError
from keepstep.wire import messages as wire


class Saver:
    def __init__(
        self, world: World, state: State, labels: Labels, send: Callable[[wire.Message], None]
    ) -> None:
        self._world, self._state, self._labels, self._send = world, state, labels, send
        self._buffer = Buffer(world.rank, world.size, state.began)
        self._writer: Writer | None = None
        self._step, self._error = 0, ""
        self._contents: tuple[Layout | None, bytes] = (None, b"")

    def prepare(self, *, stepped: bool) -> None:
        """Starts the writer and allocates the buffer, so that the first save need not."""
        self._writer = self._writer or Writer()
        self._buffer.prepare(Capture(self._state, saving=stepped))

    def snapshot(self, step: int, began_at: float) -> wire.Snapshot:
        """The buffer must be free. A copy that fails makes a failed save, not a failed rank."""
        world, replicas, contents = self._world, "", b""
        self._step, self._error = step, ""
        try:
            capture = Capture(self._state, saving=True)
            self._buffer.fill(capture, world.generation, step)
            replicas = self._buffer.sample_replicas(capture, step)
            contents = self._describe() if world.rank == 0 else b""
        except (KeepstepError, OSError, MemoryError, ValueError) as error:
            self._error = str(error) or type(error).__name__
        blocking_s = time.monotonic() - began_at
        return wire.Snapshot(world.generation, world.rank, step, blocking_s, replicas, contents)

    def start_write(self, checkpoint: str) -> None:
        thread = threading.Thread(target=self._write, args=(checkpoint,), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread during exit
            self._write(checkpoint)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._buffer.close()

    def disown(self) -> None:
        if self._writer:
            self._writer.disown()

    def _write(self, checkpoint: str) -> None:
        world, buffer, began_at = self._world, self._buffer, time.monotonic()
        written, error, path = None, self._error, manifest.shard_path(world.rank)
        try:
            if not error:
                self._writer = self._writer or Writer()
                target = str(manifest.folder(world.run, checkpoint) / path)
                written = wire.Shard(
                    rank=world.rank,
                    path=path,
                    size_bytes=buffer.size_bytes,
                    header_bytes=buffer.header_bytes,
                    header_xxh3=buffer.header_xxh3(),
                    chunk_bytes=shard.CHUNK_BYTES,
                    xxh3=self._writer.write(buffer.fd, buffer.size_bytes, target),
                )
        except (KeepstepError, OSError) as failure:
            error = str(failure)
        write_s = time.monotonic() - began_at
        self._send(wire.Receipt(world.generation, world.rank, self._step, written, error, write_s))

    def _describe(self) -> bytes:
        layout, labels = self._buffer.layout, self._labels
        assert layout is not None
        if self._contents[0] is not layout:
            text = {n: str(held) for n, held in layout.items() if not n.startswith(OWN_PREFIX)}
            raw = msgspec.Raw(msgspec.json.encode(text))
            contents = manifest.Contents(labels.code_version, labels.lineage, raw)
            self._contents = (layout, msgspec.json.encode(contents))
        return self._contents[1]
