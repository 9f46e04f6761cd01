"""The trainer's side: the training loop, its state, and checkpoints on disk."""
