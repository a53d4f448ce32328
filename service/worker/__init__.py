"""A worker process, the only place where a server's kernels run."""
