"""A pipeline as JSON, and plain HTTP to a control plane."""

import copy

import httpx

GRAPH = {
    "batch_size": 64,
    "seed": 7,
    "outputs": ["images", "labels"],
    "nodes": [
        {"op": "readers.file", "args": {"file_root": "train", "random_shuffle": True}, "outputs": ["jpegs", "labels"]},
        {"op": "decoders.image_random_crop", "inputs": ["jpegs"], "outputs": ["crops"]},
        {"op": "resize", "inputs": ["crops"], "args": {"size": [224, 224]}, "outputs": ["small"]},
        {"op": "random.coin_flip", "outputs": ["flip"]},
        {
            "op": "crop_mirror_normalize",
            "inputs": ["small"],
            "args": {"dtype": "float16", "mirror": {"ref": "flip"}, "std": [255.0]},
            "outputs": ["images"],
        },
    ],
}


def changed(node, **fields):
    graph = copy.deepcopy(GRAPH)
    graph["nodes"][node] |= fields
    return graph


def http_for(service):
    return httpx.Client(base_url=service.url, trust_env=False, timeout=90, params={"wait": 60})
