"""Encodes tensors to bytes and decodes them, independently of ranks."""
