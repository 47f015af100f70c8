"""Compresses the gradients of every step, with error feedback."""
