"""Training scripts to run under torchrun."""
