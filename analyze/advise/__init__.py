"""The checkpoint interval that keeps the most work, from a timeline or from figures alone."""
