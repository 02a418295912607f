"""Runs the GPU bundle's programs within limits of time and memory, and reports how each ended."""
