"""The benchmarks, and the peer methods that they compare with. This package is not installed."""
