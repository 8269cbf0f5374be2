"""What a worker computes with. Each field is the flag of the same name."""

from dataclasses import dataclass, replace
from pathlib import Path

from feedline.errors import ArgumentError
from feedline_server.net.access import Access


@dataclass(frozen=True)
class WorkerSettings:
    device: str = "auto"
    threads: int | None = None
    socket_dir: Path | None = None
    file_cache: int | None = None
    batch_cache: int | None = None
    memory: int | None = None
    gpu_memory: int | None = None
    workers_on_gpu: int = 1
    idle_seconds: float = 600
    burst: int = 1
    drain_seconds: float = 20
    allow_package: tuple[str, ...] = ()
    allow_code: bool = False
    processes: int | None = None
    metrics_port: int | None = None

    def check(self, access: Access) -> None:
        if self.allow_code and not access.token:
            raise ArgumentError(
                "--allow-code lets whoever may register a pipeline run any code here, so it needs a token, even on "
                "127.0.0.1. Set FEEDLINE_TOKEN or --token."
            )

    def shared_by(self, workers: int, on_one_gpu: int) -> "WorkerSettings":
        """The settings for each of several workers on one host, whose defaults must add up to what the host has."""
        # Only here, so that the command line can start without the engine.
        from feedline_server.engine.machine import usable_cores, usable_memory
        from feedline_server.worker.memory.budget import default_budget

        return replace(
            self,
            threads=self.threads or max(1, usable_cores() // workers),
            memory=default_budget(usable_memory() // workers) if self.memory is None else self.memory,
            workers_on_gpu=self.workers_on_gpu * on_one_gpu,  # only a worker knows the size of its GPU
        )
