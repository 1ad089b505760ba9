"""What a user can set, and the one way from there to a checked run."""
