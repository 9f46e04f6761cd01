"""Launching and supervising ranks, on Slurm or on one machine."""
