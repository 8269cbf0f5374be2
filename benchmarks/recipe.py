"""Times the ResNet-50 input recipe through the service, beside DALI and the PyTorch DataLoader.

With --rand-augment each image also gets two of RandAugment's operations. race.py says how they are timed.
Peers that are not installed are left out.

On the CPU a file's first visit costs more than later ones, which start from entry points into its scan. Feedline's
rates are those from the second epoch on, except in the row for the first epoch. That one writes some 30 batches of
copies of the files to a temporary folder. Every image is decoded every time.
"""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from race import Contender, Graph, Race, Settings, parser_for
from workload import folder_of_jpegs, jpeg_files

from feedline_server.cli.trial import endless
from feedline_server.recipe import MEAN, STD

# So that the end of an epoch is as rare as in training.
_LEAST_EPOCH = 20_000
# Where files are listed many times, this many draws for each leave 1 in 3,000 unseen.
_DRAWS_A_FILE = 8


def recipe(files: list[str], batch_size: int, augments: bool, package: Any, settings: Settings) -> Any:
    fn, types, on_gpu = package.fn, package.types, settings.hardware_load is not None
    rand_augment = importlib.import_module(f"{package.__name__}.auto_aug.rand_augment").rand_augment

    @package.pipeline_def(batch_size=batch_size, enable_conditionals=augments, **settings.for_pipeline())
    def graph() -> Any:
        jpegs, labels = fn.readers.file(files=files, random_shuffle=True, dont_use_mmap=not settings.mmap)
        hints = {"preallocate_width_hint": 2400, "preallocate_height_hint": 2400}
        options = {"device": "mixed", "hw_decoder_load": settings.hardware_load, **hints} if on_gpu else {}
        images = fn.resize(fn.decoders.image_random_crop(jpegs, **options), size=[224, 224])
        if augments:
            images = rand_augment(images, n=2, m=9, shape=(224, 224))
        dtype = types.FLOAT16 if on_gpu else types.FLOAT
        return fn.crop_mirror_normalize(images, dtype=dtype, mirror=fn.random.coin_flip(), mean=MEAN, std=STD), labels

    return graph()


class TorchImages:
    def __init__(self, files: list[str]) -> None:
        from torchvision import transforms

        self._files = files
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        normalize = transforms.Normalize([value / 255 for value in MEAN], [value / 255 for value in STD])
        self._transform = transforms.Compose([*steps, normalize])

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        return self._transform(Image.open(self._files[index]).convert("RGB")), index


def data_loader(files: list[str], batch_size: int, workers: int) -> list[Iterator[Any]]:
    from torch.utils.data import DataLoader

    options = {"shuffle": True, "drop_last": True, "persistent_workers": True, "multiprocessing_context": "fork"}
    return [endless(DataLoader(TorchImages(files), batch_size, num_workers=workers, **options))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, batch_size=256, seconds=4)
    parser.add_argument("folder", type=folder_of_jpegs, help="JPEG files, at any depth")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rand-augment", action="store_true")
    options = parser.parse_args(arguments)

    folder, on_gpu = options.folder, options.device == "gpu"
    files = [str(folder / name) for name in jpeg_files(folder, _LEAST_EPOCH)]
    if not on_gpu:
        files = files[:: len(files) // _LEAST_EPOCH]  # so that the second epoch comes soon
    warm_up = 0 if on_gpu else -(-min(len(files), _DRAWS_A_FILE * len(set(files))) // options.batch_size)
    race = Race(parser, options, on_gpu, warm_up)

    def graph_of(files: list[str]) -> Graph:
        return partial(recipe, files, options.batch_size, options.rand_augment)

    graph = graph_of(files)
    with (
        race.first_epoch(graph_of, files) as first,
        race.served(graph, folder, ["cuda"] * on_gpu + ["shm", "tcp", "grpc"]) as contenders,
    ):
        if not options.rand_augment and race.has_peer("torchvision"):
            start = partial(data_loader, files, options.batch_size, race.cores)
            contenders.append(Contender("PyTorch DataLoader", start, ahead=2 * race.cores, together=race.cores))
        race.run(graph, first + contenders)


if __name__ == "__main__":
    main()
