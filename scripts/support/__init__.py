"""Helpers shared by the tests, benchmarks and examples."""
