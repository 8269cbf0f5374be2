"""Jobs that nothing names, as far as one process opens several of their ranks itself.

Rank 0 begins such a job, and the other ranks of that name and world size join it, each once. So a sweep that opens
rank 0 again begins another. This is a guess, and so it may refuse a rank, but changes what a rank reads only while
another of the job is still open.
"""

import os
import secrets
import weakref

_MOST_KEPT = 16


class LocalJob:
    def __init__(self, terms: object) -> None:
        self.name = secrets.token_hex(16)
        self.terms = terms  # what its first rank reads
        self.ranks: set[int] = set()
        self.open = weakref.WeakSet[object]()

    def takes(self, rank: int) -> bool:
        return rank not in self.ranks and (0 in self.ranks or bool(self.open))


_jobs: dict[object, list[LocalJob]] = {}


def join_local_job(subject: object, rank: int, terms: object) -> LocalJob:
    """The latest job that reads alike, since each rank may open several loaders. Else the latest, or a new one."""
    jobs = _jobs.setdefault((os.getpid(), subject), [])
    candidates = [job for job in reversed(jobs) if job.terms == terms] + jobs[-1:]
    job = next((job for job in candidates if job.takes(rank)), None)
    if job is None:
        job = LocalJob(terms)
        jobs[:] = [*jobs, job][-_MOST_KEPT:]
    job.ranks.add(rank)
    return job
