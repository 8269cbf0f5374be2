"""Folders of files that hold their own names, and pipelines that read several side by side."""

from feedline import fn
from tests.server.data.formats.shard_files import pipeline_of


def clips(root, kind, numbers, module=fn, **options):
    numbers = range(numbers) if isinstance(numbers, int) else numbers
    (folder := root / f"{kind}-{numbers[0]}-{len(numbers)}").mkdir(exist_ok=True)
    for number in numbers:
        if not (path := folder / f"{number:03}.wav").exists():
            path.write_text(f"{number:03}")
    files = [f"{number:03}.wav" for number in numbers]
    return module.readers.file(file_root=str(folder), files=files, name=kind, **options)[0]


def speech_and_noise(root, speech=None, noise=None, batch_size=4):
    """Unless told otherwise, only the noise is shuffled, and nothing says that it is independent."""
    noise = {"shuffle_after_epoch": True} if noise is None else noise
    return pipeline_of([clips(root, "speech", 10, **speech or {}), clips(root, "noise", 3, **noise)], batch_size)


def numbers(samples):
    return [int(bytes(sample)) for sample in samples]


def columns(pipeline, runs):
    batches = [[numbers(output.as_array()) for output in pipeline.run()] for _ in range(runs)]
    return [[number for batch in column for number in batch] for column in zip(*batches, strict=True)]
