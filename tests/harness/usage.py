"""What a worker reports of itself, which is as old as its last heartbeat."""

from tests.harness.service import eventually

MIB = 1 << 20


def usage_when(service, condition=lambda usage: True, **values):
    """The first report of the service's latest worker that has these values and meets the condition."""

    def look():
        (usage,) = [worker["usage"] for worker in service.client.workers() if worker["address"] == service.address]
        return values.items() <= usage.items() and condition(usage) and usage

    return eventually(look)


def gpu_memory_falls_to(service, nbytes, batches):
    """Wait until the idle worker holds that much on its GPU. Its count of `batches` rules out an earlier report."""
    usage_when(service, lambda usage: usage["computed_batches"] >= batches, loaders=0, gpu_memory_allocated=nbytes)
