"""Train a small classifier with JAX from a Feedline service, with each batch spread over all devices.

feedline serve --data-root DIR              # DIR/train holds a folder of images for each class
python examples/train_jax.py train
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline
from feedline import fn, pipeline_def
from feedline.plugin.jax import FeedlineGenericIterator

Weights = list[jax.Array]


@pipeline_def(seed=7)
def training_input(folder: str) -> tuple[feedline.DataNode, feedline.DataNode]:
    jpegs, labels = fn.readers.file(file_root=folder, random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, device="mixed", random_area=[0.3, 1.0])
    images = fn.resize(images, size=[32, 32])
    images = fn.crop_mirror_normalize(
        images, mirror=fn.random.coin_flip(), mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]
    )
    return images, labels


def initial_weights(classes: int) -> Weights:
    random = np.random.default_rng(0)
    shapes = [(16, 3, 3, 3), (32, 16, 3, 3), (classes, 32)]
    return [jnp.asarray(random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)) for shape in shapes]


def loss_of(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    for kernel in weights[:-1]:
        images = jax.nn.relu(jax.lax.conv(images, kernel, (2, 2), "SAME"))
    scores = jax.nn.log_softmax(images.mean(axis=(2, 3)) @ weights[-1].T)
    return -jnp.take_along_axis(scores, labels, axis=1).mean()


@jax.jit
def step(weights: Weights, images: jax.Array, labels: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
    return [weight - 0.1 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the class folders' parent, relative to the worker's data root")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16, help="a multiple of the number of devices")
    options = parser.parse_args()

    client = feedline.connect(options.control)
    classes = client.register("example-jax", training_input(options.folder, batch_size=options.batch_size))["classes"]
    if len(classes) < 2:
        parser.error(f"{options.folder} needs a sub-folder for each of two or more classes")

    weights = initial_weights(len(classes))
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    with FeedlineGenericIterator("example-jax", ["images", "labels"], sharding=sharding, service=client) as batches:
        for epoch in range(options.epochs):
            losses = []
            for batch in batches:
                weights, loss = step(weights, batch["images"], batch["labels"])
                losses.append(loss)
            print(f"epoch {epoch}: loss {np.mean(jax.device_get(losses)):.3f}")


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
