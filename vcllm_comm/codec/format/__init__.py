"""The bytes of stored packets, which docs/formats.md specifies."""
