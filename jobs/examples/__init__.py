"""Short, real trainers. Each ends by printing a digest of its state."""
