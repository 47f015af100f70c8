"""`local_steps` with a coordinator: machines may fail, join and run at different speeds."""
