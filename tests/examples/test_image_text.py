import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.harness.service import Service
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.decoders.image_files import encode
from tests.server.ops.readers.text.tokenizers_of_tests import librarys_own, word_piece, write_tokenizer
from tests.support import ROOT

pytestmark = pytest.mark.slow

COLOURS = ["red", "green", "blue"]


def store_pairs(path, metadata):
    """As img2dataset writes them. The caption names the image's colour, but only where the filters pass."""
    members = {}
    for number, (is_good, document) in enumerate(metadata):
        key, pixels = f"{path.stem}{number:04}", np.full((40, 48, 3), 30 + 190 * np.eye(3)[number % 3], np.uint8)
        members[f"{key}.jpg"] = encode(pixels, "JPEG")
        members[f"{key}.json"] = json.dumps(document, indent=4).encode()
        members[f"{key}.txt"] = f"a {COLOURS[number % 3] if is_good else 'dog'} photo".encode()
    path.parent.mkdir(exist_ok=True)
    write_tar(path, members)


def test_a_model_learns_from_the_pairs_that_pass(tmp_path):
    large, small = ({"original_width": width, "original_height": 300} for width in (200, 199))
    web = [(True, large | {"similarity": 0.3})] * 14 + [(False, small | {"similarity": 0.3})]
    web += [(False, large | {"similarity": similarity}) for similarity in (0.28, None)]
    for shard in range(2):
        store_pairs(tmp_path / f"web/{shard}.tar", web)
    store_pairs(tmp_path / "curated/0.tar", [(False, small)] + [(True, large)] * 12)
    write_tokenizer(tmp_path, word_piece())
    with Service(tmp_path) as service:
        service.add_worker()
        options = [
            "web/*.tar",
            "curated/*.tar",
            f"--control={service.url}",
            "--batch-size=10",
            "--side=32",
            "--epochs=5",
        ]
        printed = subprocess.check_output([sys.executable, ROOT / "examples/image_text.py", *options], text=True)
        with service.client.loader("image-text", strings="captions", zero_copy=False) as loader:
            batches = list(loader)
    matched = [int(count) for count in re.findall(r"40 pairs, 28 from the web, (\d+) found", printed)]
    assert len(matched) == 5 and matched[0] < matched[-1] == 40
    assert len(set(itertools.chain(*(batch.indices for batch in batches)))) == 40
    for images, ids, mask, captions in batches:
        assert captions == [f"a {COLOURS[channel]} photo" for channel in images.mean(axis=(2, 3)).argmax(1)]
        np.testing.assert_array_equal([ids, mask], librarys_own(word_piece(), captions, 77, 3))
