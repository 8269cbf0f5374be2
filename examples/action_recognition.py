"""Train a small action classifier on clips of video.

python examples/action_recognition.py DIR/actions --generate    # unless it holds a folder of videos for each class
feedline serve --data-root DIR
python examples/action_recognition.py actions

The generated videos show a pattern that drifts left, right, up or down. No single frame tells which.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import feedline
from feedline import fn, pipeline_def, types

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


@pipeline_def(seed=7, output_names=["clips", "labels"])
def action_input(folder: str, training: bool, frames: int, side: int) -> tuple[feedline.DataNode, feedline.DataNode]:
    clips, labels = fn.readers.video(
        file_root=folder,
        split=(0.0, 0.8) if training else (0.8, 1.0),  # by video, so that no clip has a neighbour on the other side
        sequence_length=frames,
        fps=10,  # whatever a file's own rate
        clips_per_video=4 if training else None,  # new starts each epoch, or else one clip after another
        random_shuffle=training,
    )
    # One draw serves all frames of a clip. There is no flip, which would turn left into right.
    if training:
        clips = fn.random_resized_crop(clips, size=side, random_area=[0.5, 1.0])
    else:
        clips = fn.resize(clips, size=side, mode="not_smaller")
    clips = fn.crop_mirror_normalize(clips, crop=(side, side), mean=[114.75], std=[57.4], output_layout="CFHW")
    return clips, fn.cast(labels, dtype=types.INT64)


def generate(folder: Path, videos: int = 12, side: int = 96, frames: int = 50) -> None:
    import av

    random = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        (folder / name).mkdir(parents=True)
        for number in range(videos):
            # Tiled, so that the middle joins up with itself at its edges.
            spots = np.tile(random.integers(0, 256, (6, 6, 3), np.uint8), (3, 3, 1))
            pattern = np.asarray(Image.fromarray(spots).resize((3 * side, 3 * side)))[side:-side, side:-side]
            step = random.integers(1, 3) * np.array(direction)
            with av.open(folder / name / f"{number:02}.mp4", "w") as file:
                stream = file.add_stream("libx264", rate=25, width=side, height=side)
                for frame in range(frames):
                    pixels = np.roll(pattern, frame * step, axis=(0, 1))
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                file.mux(stream.encode())


def small_network(classes: int) -> nn.Module:
    layers = []
    for inputs, outputs in ((3, 16), (16, 32)):
        layers += [nn.Conv3d(inputs, outputs, 3, stride=(1, 2, 2), padding=1), nn.BatchNorm3d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the class folders' parent, relative to the worker's data root")
    parser.add_argument("--generate", action="store_true", help="only write videos into a new folder on this machine")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--frames", type=int, default=8, help="in a clip, at 10 a second")
    parser.add_argument("--side", type=int, default=32, help="the frames' side, in pixels")
    options = parser.parse_args()
    if options.generate:
        if Path(options.folder).exists():
            parser.error(f"{options.folder} exists already. Name a new folder to generate")
        return generate(Path(options.folder))

    client = feedline.connect(options.control)
    for name, training in (("actions-train", True), ("actions-val", False)):
        pipeline = action_input(options.folder, training, options.frames, options.side, batch_size=options.batch_size)
        classes = client.register(name, pipeline)["classes"]
        if len(classes) < 2:
            parser.error(f"{options.folder} needs a sub-folder for each of two or more classes")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = small_network(len(classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    with client.loader("actions-train", framework="torch", device=device) as loader:
        for epoch in range(options.epochs):
            losses = []
            for clips, labels in loader:  # [B, 3, frames, side, side] and [B, 1]
                loss = nn.functional.cross_entropy(model(clips), labels[:, 0])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")

    model.eval()
    count = right = right_backwards = 0
    with client.loader("actions-val", framework="torch", device=device) as loader, torch.no_grad():
        for clips, labels in loader:
            count += len(clips)
            right += int((model(clips).argmax(1) == labels[:, 0]).sum())
            right_backwards += int((model(clips.flip(2)).argmax(1) == labels[:, 0]).sum())
    print(
        f"of {count:,} clips from other videos, {right / count:.0%} are right; {right_backwards / count:.0%} in reverse"
    )


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
