"""Ranks, machines and the connections between them."""
