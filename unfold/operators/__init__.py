"""The A of y = A x + w, as layers see it."""
