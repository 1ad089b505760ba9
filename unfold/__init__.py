"""Deep-unfolded message passing for sparse recovery."""
