"""Every use of torch's private names, so that a new torch can break only this file."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from keepstep.ckpt.shard import Box


def local_tensor(dtensor: Any) -> torch.Tensor:
    local: torch.Tensor = dtensor._local_tensor
    return local


def version(tensor: torch.Tensor) -> int:
    """Grows after each change in place, unless that goes through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def holds_plain_data(tensor: torch.Tensor) -> bool:
    """False for a subclass that wraps other tensors, and so has no bytes of its own."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def local_box(mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Box | None:
    """This rank's part of a DTensor. None if it is not one box, or this torch cannot say."""
    try:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
    except ImportError:
        return None
    for index, placement in enumerate(placements):
        # A strided shard is one box only when later placements take up its stride.
        later = enumerate(placements[index + 1 :], index + 1)
        dim, factor = getattr(placement, "dim", None), 1
        for axis, other in later:
            factor *= mesh.size(axis) if getattr(other, "dim", -1) == dim else 1
        if getattr(placement, "split_factor", factor) != factor:
            return None
    size, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return Box(tuple(map(int, offset)), tuple(map(int, size)))


def bucket_order(ddp: Any) -> list[int] | None:
    """The order of DDP's gradients in its buckets, or None while it has its first layout.

    The rebuild that DDP would do in its next forward pass is done now. That is a collective.
    """
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return None
    number = {id(p): index for index, p in enumerate(ddp._build_params_for_reducer()[0])}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [number[id(p)] for bucket in buckets for p in bucket.parameters()]


def rebuild_buckets(ddp: Any, order: list[int]) -> None:
    """Shows DDP a backward pass in which the gradients arrive in `order`. A collective."""
    parameters = ddp._build_params_for_reducer()[0]
    gradients = [p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)

    def arrive(_: torch.Tensor) -> None:
        for index in order:
            ddp.reducer._autograd_hook(index)

    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        # The reducer finishes in a callback of the autograd engine, so it needs a real pass.
        trigger: Any = torch.zeros((), requires_grad=True)
        trigger.register_hook(arrive)
        (trigger * 1).backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def after_worker_sets_handlers(call: Callable[[], None]) -> None:
    """In a freshly forked process: `call` runs if it turns out to be a DataLoader's worker."""
    module: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if original := getattr(module, "_set_worker_signal_handlers", None):

        def set_handlers() -> None:
            original()
            call()

        module._set_worker_signal_handlers = set_handlers


def collective_count() -> int | None:
    try:
        group: Any = torch.distributed.group.WORLD
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def uncompiled(module: Any) -> Any:
    """What `torch.compile` wrapped. Its names are the same with and without compiling."""
    return module._modules.get("_orig_mod", module)


def copy_versions(source: Any, state: Any) -> None:
    """A module's `load_state_dict` takes a dict without these for one from an ancient torch."""
    if hasattr(source, "_metadata"):
        state._metadata = source._metadata
