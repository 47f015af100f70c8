"""Machines train independently, and average their pseudo-gradients every `local_steps` steps."""
