"""Settings: how a run is supervised, and what its site requires."""
