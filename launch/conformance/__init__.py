"""`kerndex conform`: runs every variant that a device can against its reference, in a worker process."""
