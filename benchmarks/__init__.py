"""Benchmarks of faceveil's speed, memory and privacy, and the peer implementations that it is timed against."""
