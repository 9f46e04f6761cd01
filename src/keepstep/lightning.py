"""keepstep for Lightning: `keepstep.lightning.attach(trainer)`, before `trainer.fit`."""

from typing import Any

from keepstep.ckpt.frameworks import extras

__all__ = ["attach"]


def attach(trainer: Any, **options: Any) -> extras.Callback:
    """Adds keepstep's callback to the trainer, and returns it.

    `trainer.fit` then goes on from the newest checkpoint that verifies. The options are those of
    `keepstep.attach`, where `state` and `replicated` add to what the trainer holds.
    """
    return extras.adapter("lightning").add_callback(trainer, options)
