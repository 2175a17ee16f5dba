"""Whether the chances are calibrated, and whether the rows suggested are worth measuring."""
