"""A checkpoint's manifest: what it holds, and the checksum of every chunk of every shard."""

import re
from pathlib import Path

import msgspec
import xxhash

from keepstep.errors import DamagedError, MismatchError
from keepstep.wire.messages import Checkpoint, Shard

SCHEMA = 1
FILE_NAME = "manifest.json"
NAME = re.compile(r"g(\d+)-s(\d+)(?:-\d+)?")
_RANKS_PER_FOLDER = 256  # many nodes creating files in one folder contend for it
_SHARD_PATH = re.compile(r"\d+/rank-\d+\.safetensors")


class Contents(msgspec.Struct, frozen=True):
    """Rank 0's account of the state."""

    code_version: str | None = None
    lineage: dict[str, str] = {}
    layout: msgspec.Raw = msgspec.Raw(b"{}")  # for people; restores go by the shards' own headers


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    step: int
    generation: int
    at: float
    world_size: int
    contents: Contents
    shards: tuple[Shard, ...]


class _Versioned(msgspec.Struct):
    schema: int


def folder(run: Path, name: str) -> Path:
    if not NAME.fullmatch(name):
        raise DamagedError(f"{run}: {name!r} is not the name of a checkpoint")
    return run / "checkpoints" / name


def shard_path(rank: int) -> str:
    return f"{rank // _RANKS_PER_FOLDER:03d}/rank-{rank:05d}.safetensors"


def shard_folders(world_size: int) -> list[str]:
    return [shard_path(rank).split("/")[0] for rank in range(0, world_size, _RANKS_PER_FOLDER)]


def describe(name: str, manifest: Manifest, data: bytes) -> Checkpoint:
    size_bytes = sum(shard.size_bytes for shard in manifest.shards)
    return Checkpoint(name, manifest.step, xxhash.xxh3_64_hexdigest(data), manifest.at, size_bytes)


def parse(data: bytes, path: Path, xxh3: str | None = None) -> Manifest:
    """`xxh3` is the journal's checksum of it."""
    if xxh3 is not None and xxhash.xxh3_64_hexdigest(data) != xxh3:
        raise DamagedError(f"{path} fails its checksum")
    try:
        if (schema := msgspec.json.decode(data, type=_Versioned).schema) > SCHEMA:
            raise MismatchError(
                f"{path}: manifest schema {schema} is newer than this keepstep reads ({SCHEMA}); "
                "upgrade keepstep"
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is not a manifest: {error}") from None
    if len(manifest.shards) != manifest.world_size or not manifest.shards:
        raise DamagedError(f"{path} does not name one shard for each rank")
    for rank, shard in enumerate(manifest.shards):
        if shard.rank != rank or not _SHARD_PATH.fullmatch(shard.path):
            raise DamagedError(f"{path}: {shard.path!r} is not rank {rank}'s shard in this folder")
        if shard.chunk_bytes < 1 or len(shard.xxh3) != -(-shard.size_bytes // shard.chunk_bytes):
            raise DamagedError(f"{path}: the checksums of {shard.path} do not cover it")
    return manifest
