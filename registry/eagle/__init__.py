"""Turns eagle plugin bundles into kernels. Their libraries are read as data, and never loaded."""
