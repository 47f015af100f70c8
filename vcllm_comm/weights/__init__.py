"""Compresses a model's weights, to pack them into a file or broadcast them to other ranks."""
