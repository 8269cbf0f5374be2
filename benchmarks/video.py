"""Times clips of video: for training, from a longer file, and in a listing.

  training   16 frames, every fourth, from a random start, cropped at random to 224x224 and normalised to float32 CFHW.
             Through the service, beside decord and torchcodec, each in a PyTorch DataLoader. race.py says how they are
             timed. Each peer's settings are first tried on the same clips, and the fastest goes on
  length     The same work in-process, on a video and on one that shows it ten times. The clips are spread over
             each, at the same distances from a key frame
  listing    Registering many of the videos with a service that has listed before

The videos are generated, and are like Kinetics as it is usually stored: 10 s of 456x256 at 30 frames a second, in H.264
with x264's defaults. They pan over photographs, with a camera's noise. Peers that are not installed are left out.
"""

import argparse
import importlib
import itertools
import os
import random
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from PIL import Image
from race import Contender, Race, Settings, in_new_process, parser_for

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.recipe import MEAN, STD, photo_files
from feedline_server.worker.settings import WorkerSettings

WIDTH, HEIGHT, RATE = 456, 256, 30
LENGTH, STRIDE, SIDE = 16, 4, 224
SPAN = (LENGTH - 1) * STRIDE + 1
_PARTS = ("training", "length", "listing")
_NOISE = 4
_KEY_INTERVAL = 250  # x264's default
# So that the end of an epoch is as rare as in training.
_LEAST_EPOCH = 20_000


def write_video(path: Path, number: int, frames: int, repeats: int = 1) -> str:
    """Unless an earlier run has. The pan ends where it began, so a repeat has no cut, which would be a key frame."""
    import av

    if path.exists():
        return str(path)
    draws, photos = np.random.default_rng(number), photo_files()
    photo = Image.open(photos[number % len(photos)]).convert("RGB").resize((2 * WIDTH, 2 * HEIGHT))
    phases, unfinished = draws.uniform(0, 2 * np.pi, 2), path.with_suffix(".part")
    with av.open(unfinished, "w", "mp4") as file:
        stream = file.add_stream("libx264", RATE)
        stream.width, stream.height, stream.thread_type = WIDTH, HEIGHT, "FRAME"  # or each frame is cut into slices
        for frame in range(frames * repeats):
            left, top = (1 + np.sin(2 * np.pi * frame / frames + phases)) * (WIDTH / 2, HEIGHT / 2)
            view = photo.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, (left, top, left + WIDTH, top + HEIGHT))
            pixels = np.asarray(view) + _NOISE * draws.standard_normal((HEIGHT, WIDTH, 1), np.float32)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), "rgb24")))
        file.mux(stream.encode())
    return str(unfinished.rename(path))


def training_input(which: dict[str, Any], batch_size: int, package: Any, settings: Settings) -> Any:
    fn = package.fn

    @package.pipeline_def(batch_size=batch_size, **settings.for_pipeline())
    def graph() -> Any:
        clips, labels = fn.readers.video(**which, labels=[], sequence_length=LENGTH, stride=STRIDE, random_shuffle=True)
        corner = {name: fn.random.uniform(range=(0, 1)) for name in ("crop_pos_x", "crop_pos_y")}
        clips = fn.crop_mirror_normalize(clips, crop=(SIDE, SIDE), **corner, mean=MEAN, std=STD, output_layout="CFHW")
        return clips, labels

    return graph()


class Peer(NamedTuple):
    library: str
    workers: int
    threads: int
    seek_mode: str | None = None
    crops: bool = False  # whether the decoder does


def settings_of(library: str, cores: int) -> list[Peer]:
    shares = dict.fromkeys([(cores, 1), (cores + 1, 1), (cores, 2), (1, 2 * cores)])
    if library == "decord":
        return [Peer(library, *share) for share in shares]
    others = [Peer(library, cores, 1, "exact"), Peer(library, cores, 1, "approximate", crops=True)]
    return [*(Peer(library, *share, "approximate") for share in shares), *others]


class PeerClips:
    """A sample's draws follow from its index, so that all settings can be tried on the same clips."""

    def __init__(self, peer: Peer, files: list[str], count: int) -> None:
        import torch

        importlib.import_module(peer.library)  # before the DataLoader forks
        self._peer, self._files, self._count = peer, files, count
        self._mean, self._std = (torch.tensor(values).view(3, 1, 1, 1) for values in (MEAN, STD))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        draws, label = random.Random(index), index % len(self._files)
        clip = self._frames(self._files[label], draws.random())
        top, left = (draws.randint(0, extent - SIDE) for extent in clip.shape[1:3])
        clip = clip[:, top : top + SIDE, left : left + SIDE].permute(3, 0, 1, 2).contiguous()
        return clip.float().sub_(self._mean).div_(self._std), label

    def _frames(self, file: str, position: float) -> Any:
        """In the layout FHWC."""
        import torch

        def numbers(count: int) -> list[int]:
            start = int(position * (count - SPAN + 1))
            return list(range(start, start + SPAN, STRIDE))

        peer = self._peer
        library = importlib.import_module(peer.library)
        if peer.library == "decord":
            reader = library.VideoReader(file, num_threads=peer.threads)
            return torch.from_dlpack(reader.get_batch(numbers(len(reader))).to_dlpack())
        decoder = library.decoders.VideoDecoder(
            file,
            dimension_order="NHWC",
            num_ffmpeg_threads=peer.threads,
            seek_mode=peer.seek_mode,
            transforms=[library.transforms.RandomCrop((SIDE, SIDE))] if peer.crops else None,
        )
        return decoder.get_frames_at(numbers(len(decoder))).data


def data_loader(peer: Peer, files: list[str], count: int, batch_size: int) -> Any:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
    options = {"shuffle": True, "drop_last": True, "multiprocessing_context": "fork"}
    return DataLoader(PeerClips(peer, files, count), batch_size, num_workers=peer.workers, **options)


def peer_batches(peer: Peer, files: list[str], batch_size: int) -> list[Iterator[Any]]:
    return [endless(data_loader(peer, files, _LEAST_EPOCH, batch_size))]


def fastest(peers: list[Peer], files: list[str], clips: int) -> Peer:
    seconds = {}
    for peer in peers:
        # In batches of one, so that no worker idles for long at the end.
        loader, began = data_loader(peer, files, clips, 1), time.perf_counter()
        seconds[peer] = max(time.perf_counter() for _ in loader) - began
        print(f"{peer}: {clips / seconds[peer]:.1f} a second", flush=True)
    return min(seconds, key=seconds.__getitem__)


class VideoRace(Race):
    def compare(self, ours: Sequence[Contender], peers: Sequence[Contender]) -> None:
        rates = self._rates([*ours, *peers], self._options.rounds, self._options.seconds)
        better = max((rates[peer.name] for peer in peers if peer.name in rates), key=statistics.median, default=[])
        print("\n| | clips/s | Range | Ratio to the better peer |\n|---|---|---|---|")
        for name, own in rates.items():
            ratios = [rate / peer for rate, peer in zip(own, better, strict=False)]
            ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
            print(f"| {name} | {statistics.median(own):.1f} | {min(own):.1f} to {max(own):.1f} | {ratio} |")
        if self._failed:
            raise SystemExit(f"These failed: {', '.join(self._failed)}")


def measure_training(race: VideoRace, folder: Path, files: list[str], options: argparse.Namespace) -> None:
    peers = []
    for library in filter(race.has_peer, ("decord", "torchcodec")):
        best = in_new_process(fastest, settings_of(library, race.cores), files, options.clips)
        print(f"the fastest is {best}")
        start = partial(peer_batches, best, files, options.batch_size)
        peers.append(Contender(library, start, ahead=2 * best.workers, together=best.workers))
    which = {"filenames": files, "clips_per_video": _LEAST_EPOCH // len(files)}
    with race.served(partial(training_input, which, options.batch_size), folder, ["shm", "tcp"]) as ours:
        race.compare([contender for contender in ours if options.only in contender.name], peers)


def cost_of_clips(file: str, starts: list[int], cores: int) -> tuple[float, float]:
    """CPU milliseconds for a clip, and the process's highest memory in MiB."""
    pipeline = training_input({"filenames": [file], "step": 1, "indices": starts}, 1, feedline, Settings(cores))
    pipeline.run()
    began = time.process_time()
    for _ in starts:
        pipeline.run()
    milliseconds = (time.process_time() - began) / len(starts) * 1000
    # Not getrusage, whose figure a process inherits.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))
    return milliseconds, int(peak) / 1024


def measure_length(folder: Path, short: str, cores: int, options: argparse.Namespace) -> None:
    long = write_video(folder / f"times-{options.longer}.mp4", 0, options.frames, options.longer)
    files = {options.frames: short, options.longer * options.frames: long}
    starts = np.linspace(0, options.frames - SPAN, options.clips).astype(int)

    def starts_in(frames: int) -> list[int]:
        keys = np.arange(len(starts)) % ((frames - options.frames) // _KEY_INTERVAL + 1)
        return (starts + keys * _KEY_INTERVAL).tolist()

    rounds = np.array(
        [
            [in_new_process(cost_of_clips, file, starts_in(frames), cores) for frames, file in files.items()]
            for _ in range(options.rounds)
        ]
    )
    costs, ratios = np.median(rounds, axis=0), np.median(rounds / rounds[:, :1], axis=0)
    print("\n| Video | CPU ms a clip | Ratio | The process's peak, MiB | Ratio |\n|---|---|---|---|---|")
    for frames, cost, ratio in zip(files, costs, ratios, strict=True):
        print(
            f"| {frames / RATE:.0f} s | {cost[0]:.1f} | {ratio[0]:.2f} | {cost[1]:.0f} | {ratio[1]:.2f} |", flush=True
        )


def measure_listing(folder: Path, files: list[str], options: argparse.Namespace) -> None:
    """The rate is that for links to the videos. Equal ones compress, so the sizes are what each further video adds."""

    def register(name: str, listed: list[str]) -> Any:
        pipeline = training_input({"filenames": listed, "clips_per_video": 1}, 1, feedline, Settings(1))
        return feedline.connect(service.url).register(name, pipeline)

    def sizes_of(listed: list[str]) -> np.ndarray:
        version = register(f"few-{len(listed)}", listed)["version"]
        snapshot = httpx.get(f"{service.url}/internal/v1/versions/{version}/snapshot", timeout=60).content
        return np.array([load_snapshot(snapshot)[0].nbytes, len(snapshot)])

    with (
        tempfile.TemporaryDirectory() as state,
        tempfile.TemporaryDirectory(dir=folder) as links,
        local_service([folder], Path(state), WorkerSettings("cpu"), quiet=True) as service,
    ):
        each, rates = (sizes_of(files) - sizes_of(files[:1])) / (len(files) - 1), []
        for turn in range(options.rounds):
            names = [f"{links}/{turn}-{number:06}.mp4" for number in range(options.listed)]
            for name, file in zip(names, itertools.cycle(files)):
                os.link(file, name)
            began = time.perf_counter()
            rates.append(register(f"many-{turn}", names)["samples"] / (time.perf_counter() - began))
    sizes = " | ".join(f"{size:.0f}" for size in each)
    print("\n| Files | Files/s | Range | Bytes a file | Stored |\n|---|---|---|---|---|")
    print(f"| {options.listed:,} | {statistics.median(rates):.0f} | {min(rates):.0f} to {max(rates):.0f} | {sizes} |")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, batch_size=8, seconds=4)
    parser.add_argument("scratch", type=Path, help="where to write the videos, which stay for another run")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--videos", type=int, default=8, help="how many to generate")
    parser.add_argument("--frames", type=int, default=10 * RATE, help="in each of them")
    parser.add_argument("--longer", type=int, default=10, help="how many times as long the long video is")
    parser.add_argument("--clips", type=int, default=40, help="for each setting of a peer, and for each length")
    parser.add_argument("--listed", type=int, default=1000, help="the files of a listing")
    options = parser.parse_args(arguments)
    if options.frames < SPAN or options.videos < 2:
        parser.error(f"it takes two or more videos, of at least the {SPAN} frames that a clip spans")

    race, folder = VideoRace(parser, options), options.scratch.resolve() / f"{options.frames}-frames"
    folder.mkdir(parents=True, exist_ok=True)
    files = [write_video(folder / f"{number:04}.mp4", number, options.frames) for number in range(options.videos)]
    print(f"{len(files)} videos of {statistics.mean(map(os.path.getsize, files)) / 1000:,.0f} kB", flush=True)
    if "training" in options.parts:
        measure_training(race, folder, files, options)
    if "length" in options.parts:
        measure_length(folder, files[0], race.cores, options)
    if "listing" in options.parts:
        measure_listing(folder, files, options)


if __name__ == "__main__":
    main()
