"""Saved state: one format keyed by parameter name, its files, and readers of legacy formats."""
