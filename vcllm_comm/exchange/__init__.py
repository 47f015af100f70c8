"""Compressed collectives, independent of any framework."""
