"""Train a small classifier from a Feedline service.

feedline serve --data-root DIR              # DIR/train holds a folder of images for each class
python examples/train_pytorch.py train
torchrun --nproc-per-node 2 examples/train_pytorch.py train
"""

import argparse
import os

import torch
from torch import distributed, nn

import feedline
from feedline import fn, pipeline_def


@pipeline_def(seed=7, output_names=["images", "labels"])
def training_input(folder: str, size: int) -> tuple[feedline.DataNode, feedline.DataNode]:
    jpegs, labels = fn.readers.file(file_root=folder, random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, device="mixed", random_area=[0.3, 1.0])
    images = fn.resize(images, size=[size, size])
    images = fn.crop_mirror_normalize(
        images, mirror=fn.random.coin_flip(), mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]
    )
    return images, fn.cast(labels, dtype=feedline.types.INT64)


def small_network(classes: int) -> nn.Module:
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the class folders' parent, relative to the worker's data root")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=64, help="the images' side, in pixels")
    parser.add_argument("--dist-url", default="env://", help="where the ranks meet, under torchrun")
    options = parser.parse_args()

    client = feedline.connect(options.control)
    description = client.register(
        "example", training_input(options.folder, options.size, batch_size=options.batch_size)
    )
    if len(description["classes"]) < 2:
        parser.error(f"{options.folder} needs a sub-folder for each of two or more classes")

    device = "cpu"
    if torch.cuda.is_available():
        device = "cuda"
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.manual_seed(0)
    model = small_network(len(description["classes"])).to(device)
    if distributed.is_torchelastic_launched():
        ranks = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        distributed.init_process_group("nccl" if device == "cuda" else "gloo", options.dist_url, **ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    with client.loader("example", framework="torch", device=device) as loader:
        for epoch in range(options.epochs):
            losses = []
            for batch in loader:  # this rank's share; all ranks make the same number of steps
                images, labels = batch
                loss = nn.functional.cross_entropy(model(images), labels[:, 0])
                optimizer.zero_grad()
                (loss * float(batch.mask.any())).backward()  # a rank may be left with only a masked row
                optimizer.step()
                losses.append(loss.detach())
            if loader.rank == 0:
                print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
        stats = loader.stats()
    print(f"{stats['samples_per_second']:,.0f} images/s over {stats['transport']}; waited {stats['wait_share']:.0%}")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
