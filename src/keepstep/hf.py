"""keepstep for Hugging Face's Trainer: `keepstep.hf.attach(trainer)`, before `trainer.train`."""

from typing import Any

from keepstep.ckpt.frameworks import extras

__all__ = ["attach"]


def attach(trainer: Any, **options: Any) -> extras.Callback:
    """Adds keepstep's callback to the trainer, and returns it.

    `trainer.train` then goes on from the newest checkpoint that verifies. The options are those of
    `keepstep.attach`, where `state` and `replicated` add to what the trainer holds.
    """
    return extras.adapter("hf").add_callback(trainer, options)
