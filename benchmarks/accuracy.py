"""Compares decoding, and a resize to 224x224, with Pillow over a folder of class folders or images."""

import argparse
import os

import numpy as np
from PIL import Image, ImageOps

import feedline
from feedline import fn
from feedline_server.data.roots import Roots
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.engine.dataset import list_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()

    pipeline = feedline.Pipeline(1)
    decoded = fn.decoders.image(fn.readers.file(file_root=options.folder)[0])
    pipeline.set_outputs(decoded, fn.resize(decoded, size=[224, 224], device=options.device))
    (listing,) = list_dataset(CheckedGraph(pipeline.to_dict()), Roots())

    exact, means = 0, []
    for index in range(len(listing)):
        whole, small = (output.at(0) for output in pipeline.run())
        picture = ImageOps.exif_transpose(Image.open(os.path.join(options.folder, listing.name(index)))).convert("RGB")
        exact += np.array_equal(whole, np.asarray(picture))
        means.append(
            np.abs(small.astype(int) - np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR))).mean()
        )
    print(f"decoded exactly as Pillow does: {exact} of {len(listing)}")
    print(
        f"difference from Pillow's bilinear resize, in levels: mean {np.mean(means):.3f}, worst image {max(means):.3f}"
    )


if __name__ == "__main__":
    main()
