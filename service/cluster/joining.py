"""Joins a Ray cluster that is already running."""

import logging

from kerndex.formats.errors import ArgumentMismatch, Unavailable, Unreachable
from kerndex.service.holdings import Holdings
from kerndex.service.posts import Site
from kerndex.service.settings import Settings


def join(address: str, holdings: Holdings, settings: Settings) -> Site:
    if address.strip() in ("", "local"):  # Ray would start a cluster of its own.
        raise ArgumentMismatch("--ray takes the address of a running cluster, such as 10.0.0.1:6379, or auto")
    try:
        import ray
    except ImportError as error:
        raise Unavailable(f"--ray needs Ray, which kerndex's ray extra installs: {error}") from None
    from kerndex.service.cluster.site import Cluster

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise Unreachable(f"cannot join the Ray cluster at {address}: {error}") from None
    return Cluster(holdings, settings)
