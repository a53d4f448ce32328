"""Triton kernels, as kernels for `build`. Triton itself is imported only to compile."""
