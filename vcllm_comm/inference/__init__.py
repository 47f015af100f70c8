"""Models and key-value caches that stay compressed while they are used."""
