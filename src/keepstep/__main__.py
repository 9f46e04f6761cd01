"""`python -m keepstep`."""

from keepstep.cli.main import main

main()
