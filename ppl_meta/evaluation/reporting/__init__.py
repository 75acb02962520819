"""The tables, figures and reports that comparisons, sweeps and experiments share."""
