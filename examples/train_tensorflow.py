"""Train a small Keras classifier from a Feedline service.

feedline serve --data-root DIR              # DIR/train holds a folder of images for each class
python examples/train_tensorflow.py train
"""

import argparse

import tensorflow as tf

import feedline
from feedline import fn, pipeline_def
from feedline.plugin.tf import FeedlineDataset


@pipeline_def(seed=7, output_names=["images", "labels"])
def training_input(folder: str, size: int) -> tuple[feedline.DataNode, feedline.DataNode]:
    jpegs, labels = fn.readers.file(file_root=folder, random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, device="mixed", random_area=[0.3, 1.0])
    images = fn.resize(images, size=[size, size])
    images = fn.crop_mirror_normalize(
        images,
        output_layout="HWC",
        mirror=fn.random.coin_flip(),
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
    )
    return images, labels


def small_network(classes: int) -> tf.keras.Model:
    layers = tf.keras.layers
    convolutions = [layers.Conv2D(filters, 3, strides=2, activation="relu") for filters in (16, 32, 64)]
    return tf.keras.Sequential([*convolutions, layers.GlobalAveragePooling2D(), layers.Dense(classes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the class folders' parent, relative to the worker's data root")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=64, help="the images' side, in pixels")
    options = parser.parse_args()

    dataset = FeedlineDataset(
        training_input(options.folder, options.size, batch_size=options.batch_size),
        service=feedline.connect(options.control),
        output_shapes=((options.batch_size, options.size, options.size, 3), (options.batch_size,)),
        output_dtypes=(tf.float32, tf.int32),
    )
    if len(dataset.classes) < 2:
        parser.error(f"{options.folder} needs a sub-folder for each of two or more classes")

    tf.keras.utils.set_random_seed(0)
    model = small_network(len(dataset.classes))
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    model.fit(dataset, epochs=options.epochs, steps_per_epoch=dataset.steps_per_epoch, shuffle=False, verbose=2)


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
