"""The launcher: compresses the models of a script that is not edited."""
