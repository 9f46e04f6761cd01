"""What happened in a run. The journal decides recovery; events only explain it."""
