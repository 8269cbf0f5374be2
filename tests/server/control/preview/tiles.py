"""A preview's tiles, and the loader's rows that they should show."""

import base64
import io

import httpx
import numpy as np
from PIL import Image


def get(service, name, route="preview", **query):
    return httpx.get(f"{service.url}/v1/pipelines/{name}/{route}", params=query, trust_env=False, timeout=200)


def tiles_of(service, name, **query):
    """Each with its `pixels`."""
    answer = get(service, name, **query)
    assert answer.status_code == 200, answer.text
    told = answer.json()
    image = Image.open(io.BytesIO(base64.b64decode(told["png"])))
    assert (image.format, image.size) == ("PNG", (told["width"], told["height"]))
    pixels = np.asarray(image)
    return [
        tile | {"pixels": pixels[tile["y"] : tile["y"] + tile["height"], tile["x"] : tile["x"] + tile["width"]]}
        for tile in told["tiles"]
    ]


def rows_of(client, name, epoch=0, **options):
    with client.loader(name, zero_copy=False, timeout=240, **options) as loader:
        loader.set_epoch(epoch)
        return [row for batch in loader for row in zip(batch.indices, *batch, strict=True)]
