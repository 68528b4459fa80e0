"""One generator for each loop pattern. Each writes what one GPU thread does, for a schedule that it is given."""
