"""The collectives of one round, and the order in which rounds run."""
