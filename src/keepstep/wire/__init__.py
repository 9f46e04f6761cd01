"""What the processes of a run say to each other, and how they come to trust each other."""
