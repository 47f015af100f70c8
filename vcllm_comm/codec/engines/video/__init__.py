"""Encodes levels as H.264 or HEVC pictures."""
