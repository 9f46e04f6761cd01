"""Scripted faults against real processes."""
