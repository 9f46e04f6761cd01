"""torch's tensors, DTensors included, as arrays."""

import functools
from typing import Any

import torch

from keepstep.ckpt import torch_private
from keepstep.ckpt.arrays import Array, Bytes, Slices
from keepstep.ckpt.shard import Box, Scope, Spec
from keepstep.errors import MismatchError, StateError

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = {str(d)[6:]: d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_dtensor(value: object) -> bool:
    return any(kind.__name__ == "DTensor" for kind in type(value).__mro__)


def local_part(value: torch.Tensor) -> torch.Tensor:
    plain = type(value) in _PLAIN or not is_dtensor(value)
    return value if plain else torch_private.local_tensor(value)


def from_tensor(value: Any, scope: Scope, name: str) -> Array:
    local, part, peers = value, None, None
    if type(value) not in _PLAIN:
        if is_dtensor(value):
            local = torch_private.local_tensor(value)
            scope, part, peers = _placement(value, local)
        if not torch_private.holds_plain_data(local):
            raise StateError(f"{name} is a {type(local).__name__}, which cannot be saved")
    on_host = local.is_cpu
    if local.layout is not torch.strided or local.is_quantized or local.is_nested or local.is_meta:
        raise StateError(f"{name} is a sparse, quantized, nested or meta tensor; save a dense one")
    shape = tuple(value.shape if part else local.shape)
    library = "torch" if on_host else local.device.type
    spec = Spec(_NAMES[local.dtype], local.itemsize, shape, scope, library, part)
    start, strides = local.data_ptr(), local.stride()
    in_order = local.is_contiguous()
    as_stored = not (local.is_conj() or local.is_neg())
    address = start if on_host and in_order and as_stored else 0
    writable = in_order or 0 not in strides
    return Array(spec, value, local, address, (start, spec, strides, as_stored), writable, peers)


def allocate(spec: Spec, name: str, like: Any) -> Array:
    dtype = parse_dtype(spec.dtype)
    if is_dtensor(like) and spec.shape in (like.shape, torch_private.local_tensor(like).shape):
        return from_tensor(torch.empty_like(like, dtype=dtype), spec.scope, name)
    if spec.scope is Scope.SHARDED:
        raise MismatchError(
            f"the checkpoint holds the DTensor {name}, and nothing shows how to shard it now. "
            "Create it before the restore"
        )
    device = "cpu" if spec.library == "torch" else spec.library
    return from_tensor(torch.empty(spec.shape, dtype=dtype, device=device), spec.scope, name)


def parse_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise MismatchError(f"the checkpoint holds {name}, which torch {torch.__version__} lacks")
    return _DTYPES[name]


def copy_out(local: torch.Tensor, where: Slices, into: Bytes, non_blocking: bool = False) -> None:
    source = local.detach()[where]
    _view(into, source).copy_(source, non_blocking)


def copy_in(local: torch.Tensor, where: Slices, data: Bytes) -> None:
    target = local.detach()[where]
    target.copy_(_view(data, target))


def _view(data: Bytes, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(data, dtype=like.dtype).view(like.shape)


def _placement(value: Any, local: torch.Tensor) -> tuple[Scope, Box | None, tuple[int, ...] | None]:
    mesh, placements = value.device_mesh, tuple(value.placements)
    simple = all(p.is_replicate() or hasattr(p, "dim") for p in placements)
    # On a part of the world, as in one pipeline stage, other ranks use this name for other data.
    if not simple or mesh.size() != torch.distributed.get_world_size():
        return Scope.RANK, None, None
    box, peers = _box_and_peers(mesh, placements, value.shape)
    if box is None or box.shape != tuple(local.shape):
        return Scope.RANK, None, None
    return Scope.SHARDED, box, peers


@functools.lru_cache(4096)
def _box_and_peers(
    mesh: Any, placements: tuple[Any, ...], shape: torch.Size
) -> tuple[Box | None, tuple[int, ...]]:
    here = mesh.get_coordinate()
    where = tuple(slice(None) if p.is_replicate() else here[i] for i, p in enumerate(placements))
    peers = tuple(sorted(mesh.mesh[where].flatten().tolist()))
    return torch_private.local_box(mesh, placements, shape), peers
