"""Train a small CLIP-like model on two sets of image-text shards, filtered by their metadata and mixed 70 to 30.

feedline serve --data-root DIR      # DIR holds img2dataset's shards (.jpg, .txt, .json) and a tokenizer.json
python examples/image_text.py "web/*.tar" "curated/*.tar"
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import feedline
from feedline import fn, pipeline_def, types

# Ids share rows beyond this many, so that the model takes any tokenizer.
EMBEDDINGS, WIDTH = 1 << 15, 64


@pipeline_def(seed=7, output_names=["images", "ids", "mask", "captions"])
def training_input(web: str, curated: str, tokenizer: str, side: int) -> tuple[feedline.DataNode, ...]:
    is_large = [("original_width", ">=", 200), ("original_height", ">=", 200)]
    sources = [
        fn.readers.webdataset(paths=web, ext=["jpg", "txt"], filters=[*is_large, ("similarity", ">", 0.28)]),
        fn.readers.webdataset(paths=curated, ext=["jpg", "txt"], filters=is_large),
    ]
    jpegs, captions = fn.readers.mix(sources, weights=[0.7, 0.3])
    images = fn.decoders.image_random_crop(jpegs, random_area=[0.9, 1.0], device="mixed")
    images = fn.resize(images, size=[side, side])
    images = fn.crop_mirror_normalize(images, dtype=types.FLOAT, mean=[122.8, 116.7, 104.1], std=[68.5, 66.6, 70.3])
    ids, mask = fn.tokenize(captions, tokenizer=tokenizer, max_length=77)
    return images, ids, mask, captions


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolutions = nn.Conv2d(3, 32, 4, stride=4), nn.ReLU(), nn.Conv2d(32, WIDTH, 3, stride=2), nn.ReLU()
        self.see = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, WIDTH))
        self.embed, self.read = nn.Embedding(EMBEDDINGS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, images: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """How well each image goes with each caption."""
        words = (self.embed(ids % EMBEDDINGS) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return 10 * functional.normalize(self.see(images)) @ functional.normalize(self.read(words)).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("web", help="the shards that have a `similarity`, relative to the worker's data root")
    parser.add_argument("curated", help="the other shards, likewise")
    parser.add_argument("--tokenizer", default="tokenizer.json", help="likewise")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--side", type=int, default=224)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    client = feedline.connect(options.control)
    paths = options.web, options.curated, options.tokenizer
    client.register("image-text", training_input(*paths, options.side, batch_size=options.batch_size))
    with client.loader("image-text", framework="torch", device=device, strings=["captions"]) as loader:
        for epoch in range(options.epochs):
            pairs = from_web = matched = 0
            for batch in loader:
                images, ids, mask, captions = batch  # [B, 3, side, side], [B, 77], [B, 77] and a list of str
                scores, own = model(images, ids, mask), torch.arange(len(images), device=device)
                optimizer.zero_grad()
                (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)).backward()
                optimizer.step()
                matched += sum(captions[row] == captions[best] for row, best in enumerate(scores.argmax(1).tolist()))
                pairs, from_web = pairs + len(images), from_web + int((batch.sources == 0).sum())
            print(f"epoch {epoch}: {pairs:,} pairs, {from_web:,} from the web, {matched:,} found their caption")


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
