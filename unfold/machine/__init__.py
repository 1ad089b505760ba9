"""Devices, memory and compilers: all that is no mathematics."""
