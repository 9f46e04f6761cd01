"""Runs for training loops that a framework owns: Hugging Face's Trainer, and Lightning."""
