"""Triton kernels. Each file holds one job's kernels; the ops above them choose tiles and launch."""
