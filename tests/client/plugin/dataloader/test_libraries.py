"""torchvision's ImageFolder, natively and as Python, and a Hugging Face data set."""

import shutil

import pytest
import torch
from torch.utils import data

import feedline
from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.comparing import spelled
from tests.harness.service import Service

pytestmark = pytest.mark.torchvision

TOKEN = "a-token-for-this-test"


@pytest.fixture
def folder(data_root):
    """Makes an ImageFolder that crops to a size."""
    torchvision = pytest.importorskip("torchvision")
    steps = torchvision.transforms

    def make(size=24, root=data_root / "train"):
        return torchvision.datasets.ImageFolder(root, steps.Compose([steps.CenterCrop(size), steps.ToTensor()]))

    return make


def assert_like_pytorchs(batches, dataset, batch_size, indices=None):
    for batch, wanted in zip(batches, data.DataLoader(dataset, batch_size, sampler=indices), strict=True):
        assert type(batch) is list and type(batch[0]) is torch.Tensor and spelled(batch[1]) == spelled(wanted[1])
        torch.testing.assert_close(batch[0], wanted[0], atol=1e-6, rtol=0)


def test_an_image_folder_runs_natively_and_follows_its_transform(folder):
    dataset, indices = folder(), [52, 3, 17, 30, 9]
    with DataLoader(dataset, 2, sampler=indices, num_workers=4) as loader:
        assert "natively on a private service: decoding, CenterCrop, ToTensor." in loader.explain()
        assert_like_pytorchs(loader, dataset, 2, indices)
        assert loader.indices.tolist() == [9] and "cpu" in loader.stats()["stages"]
        version = loader.state_dict()["version"]
        assert_like_pytorchs(loader, dataset, 2, indices)
        assert loader.state_dict()["version"] == version

        dataset.transform = folder(16).transform
        assert_like_pytorchs(loader, dataset, 2, indices)
        dataset.target_transform = float
        assert_like_pytorchs(loader, dataset, 2, indices)
        assert "runs as Python" in loader.explain() and "target_transform" in loader.explain()
        assert loader.state_dict()["epoch"] == 4


def test_a_file_that_only_pil_reads_names_the_way_out(folder, data_root, tmp_path):
    from PIL import Image

    shutil.copytree(next((data_root / "train").iterdir()), tmp_path / "class")
    Image.new("RGB", (30, 30), "teal").save(tmp_path / "class/odd.jpg", format="PCX")
    dataset = folder(root=tmp_path)
    with pytest.raises(feedline.DataError, match=r"odd\.jpg.*native=False"):
        list(DataLoader(dataset, 4))
    with DataLoader(dataset, 4, native=False) as loader:
        assert_like_pytorchs(loader, dataset, 4)
        assert "native=False" in loader.explain()


def test_a_shared_service_needs_allow_code_only_for_python(folder, data_root, tmp_path):
    shutil.copytree(next((data_root / "train").iterdir()), tmp_path / "class")
    inside, outside = folder(), folder(root=tmp_path)
    with Service(data_root, control_arguments=["--token", TOKEN], token=TOKEN) as service:
        strict = service.add_worker("cpu", "--token", TOKEN)
        with DataLoader(inside, 20, service=service.client) as loader:
            assert f"natively on {service.url}" in loader.explain()
            assert_like_pytorchs(loader, inside, 20)
        with pytest.raises(feedline.FeedlineError, match=r"--allow-code.*data roots"):
            DataLoader(outside, service=service.client)
        strict.process.terminate()
        strict.process.wait()
        service.add_worker("cpu", "--token", TOKEN, "--allow-code")
        with DataLoader(outside, 20, service=service.client) as loader:
            assert "runs as Python" in loader.explain() and "data roots" in loader.explain()
            assert_like_pytorchs(loader, outside, 20)


def test_a_hugging_face_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    columns = {"text": list("abcdefg"), "label": list(range(7)), "ids": [[row, row + 1] for row in range(7)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).with_format("torch")
    with DataLoader(dataset, 3) as loader:
        for _ in range(2):
            assert spelled(list(loader)) == spelled(list(data.DataLoader(dataset, 3)))
        assert loader.stats()["samples"] == 14  # so it was not registered again
    with pytest.raises(feedline.ArgumentError, match="without streaming"):
        DataLoader(dataset.to_iterable_dataset())
