"""`keepstep doctor`: what a cluster and a folder are like, and what follows for a long run."""
