"""Kernels as PyTorch operators. Nothing else in kerndex imports torch."""
