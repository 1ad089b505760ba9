"""`unfold.recover`: its door, and the stages that it runs by default."""
