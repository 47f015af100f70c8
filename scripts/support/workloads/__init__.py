"""Models, data and the training loop that the scripts share."""
