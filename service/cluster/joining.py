"""Joins a Ray cluster that is already running."""

import logging
from functools import partial

from kerndex.formats.errors import ArgumentMismatch, Unavailable, Unreachable
from kerndex.service.cluster.threads import aside
from kerndex.service.holdings import Holdings
from kerndex.service.posts import Site
from kerndex.service.settings import Settings

_SECONDS = 30


def join(address: str, holdings: Holdings, settings: Settings) -> Site:
    if address.strip() in ("", "local"):  # Ray would start a cluster of its own.
        raise ArgumentMismatch("--ray takes the address of a running cluster, such as 10.0.0.1:6379, or auto")
    try:
        import ray
    except ImportError as error:
        raise Unavailable(f"--ray needs Ray, which kerndex's ray extra installs: {error}") from None
    from kerndex.service.cluster.site import Cluster

    try:
        aside(partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False)).result(_SECONDS)
    except Exception as error:
        cause = str(error) or f"it has not answered in {_SECONDS} s"
        raise Unreachable(f"cannot join the Ray cluster at {address}: {cause}") from None
    return Cluster(holdings, settings)
