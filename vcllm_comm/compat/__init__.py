"""Wraps PyTorch's private and version-dependent APIs, testing for features and not versions."""
