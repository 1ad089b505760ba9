"""Running layers until each vector stops, and what they found."""
