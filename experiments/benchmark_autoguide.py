"""Measure the CPU time and the ELBO of models that need the automatic guide. `--help` lists the commands."""

from timing.autoguide import main

if __name__ == "__main__":
    main()
