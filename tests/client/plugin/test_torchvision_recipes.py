"""Which data sets become graphs, and that those give what default_collate would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from feedline.plugin._torchvision import native_recipe
from tests.client.transforms.references import assert_near
from tests.support import outputs_of

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture
def folder(data_root):
    """Makes an ImageFolder from the source text of a transform, or of a list for Compose."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
    names = {"torch": torch, "v1": v1, "v2": v2, "MEAN": MEAN, "STD": STD, "tv_tensors": torchvision.tv_tensors}

    def make(steps="[v1.CenterCrop(48), v1.PILToTensor()]", root=data_root / "train", **options):
        transform = eval(steps, names)
        transform = v1.Compose(transform) if isinstance(transform, list) else transform
        return torchvision.datasets.ImageFolder(root, transform, **options)

    return make


def assert_collated_alike(dataset, device="cpu", mean=0, most=0):
    count, recipe = min(len(dataset), 6), native_recipe(dataset)
    assert not isinstance(recipe, str), recipe
    images, labels = (output.as_array() for output in outputs_of(device, recipe.outputs(), count))
    want = sys.modules["torch"].utils.data.default_collate([dataset[index] for index in range(count)])
    assert_near([labels], [want[1].numpy()], 0, 0)
    assert_near(list(images), list(want[0].numpy()), mean, most)
    assert type(want[0]) is (recipe.tensor_class or sys.modules["torch"].Tensor)


LEVEL = 1 / 255 / min(STD)
# Each with the mean and the greatest difference that it may have. The random steps are left no choice.
NATIVE = {
    "[v1.Resize(40), v1.CenterCrop(33), v1.ToTensor(), v1.Normalize(MEAN, STD)]": (0.3 * LEVEL, 1.01 * LEVEL),
    "[v1.Resize((31, 45), 3, antialias=False), v1.PILToTensor(), v1.RandomVerticalFlip(1)]": (0.3, 2),
    "[v1.PILToTensor(), v1.Resize((131, 77), v1.InterpolationMode.BICUBIC)]": (0.01, 1),
    "v2.Compose([v2.ToImage(), v2.Compose([v2.RandomResizedCrop(30, (2, 2)), v2.RandomHorizontalFlip(1)]),"
    " v2.ToDtype(torch.uint8, scale=True), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD),"
    " v2.ToPureTensor()])": (0.3 * LEVEL, 1.01 * LEVEL),
    "[v1.ToTensor(), v1.Resize((20, 30), antialias=False), v1.Normalize(torch.tensor(MEAN), 0.5)]": (1e-5, 1e-4),
    "[v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(150), v1.GaussianBlur(3, 1.0)]": (1e-6, 1e-5),
    "[v1.CenterCrop(150), v1.ToTensor(), v2.Normalize(torch.tensor(MEAN), torch.tensor(STD))]": (1e-6, 1e-6),
    "[v1.CenterCrop(30), v1.ToTensor(), v1.ColorJitter(hue=(0.2, 0.2)), v1.RandomGrayscale(1)]": (1e-6, 1e-5),
    "[v1.CenterCrop(30), v1.PILToTensor(), v1.ColorJitter(hue=(0.2, 0.2))]": (0.05, 1),
    "[v1.CenterCrop(30), v2.ToImage(), v2.ToDtype(torch.float64), v2.Normalize([100], [2])]": (0, 0),
    "[v1.CenterCrop(30), v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)]": (0, 0),
    "[v1.CenterCrop(20), v2.RandomCrop((26, 24), (1, 2, 3, 4), fill=(5, 6, 7)), v2.PILToTensor()]": (0, 0),
    "[v1.CenterCrop(20), v1.ToTensor(), v1.RandomCrop((24, 22), (1, 2), fill=0.5)]": (1e-7, 1e-7),
    "[v1.CenterCrop(30), v1.RandomHorizontalFlip(0), v2.RandomGrayscale(0), v1.ColorJitter(), v2.RandAugment(0),"
    " v1.PILToTensor(), v2.RandomErasing(0)]": (0, 0),
}


@pytest.mark.torchvision
@pytest.mark.parametrize("steps", NATIVE)
def test_batches_are_those_of_default_collate(folder, steps):
    assert_collated_alike(folder(steps), "cpu", *NATIVE[steps])


@pytest.mark.torchvision
def test_the_evaluation_recipe_on_each_device(folder, device):
    steps, bounds = next(iter(NATIVE.items()))
    assert_collated_alike(folder(steps), device, *bounds)


@pytest.mark.torchvision
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_random_step_runs_and_is_named(folder, version):
    steps = [
        *("RandomCrop(100, 4, True)", "RandomResizedCrop(32)", "RandomHorizontalFlip()", "RandomVerticalFlip()"),
        *("RandAugment()", "TrivialAugmentWide(fill=9)", "ColorJitter(0.4, 0.4, 0.4, 0.1)", "RandomGrayscale()"),
        *("GaussianBlur(5)", "PILToTensor()", "ConvertImageDtype(torch.float32)", "Normalize(MEAN, STD)"),
        "RandomErasing(value='random')",
    ]
    recipe = native_recipe(folder("[" + ", ".join(f"{version}.{step}" for step in steps) + "]"))
    assert recipe.steps == [step.partition("(")[0] for step in steps]
    first, second = (outputs_of("cpu", recipe.outputs(shuffle_after_epoch=True), 8, seed) for seed in (1, 2))
    assert (first[0].as_array().shape, first[0].as_array().dtype) == ((8, 3, 32, 32), np.float32)
    assert first[1].as_array().tolist() != second[1].as_array().tolist()


@pytest.mark.torchvision
def test_samples_are_those_of_the_edited_list_and_of_subsets(folder, data_root, monkeypatch):
    import torch

    monkeypatch.chdir(data_root)
    dataset = folder(root="train")
    dataset.samples = [(Path(path), np.int64(label - 2)) for path, label in dataset.samples[::-2] * 2]
    assert_collated_alike(dataset)
    part, _ = torch.utils.data.random_split(dataset, [0.5, 0.5], torch.Generator().manual_seed(0))
    assert_collated_alike(torch.utils.data.Subset(part, torch.tensor([3, -1, 3, 0])))
    assert native_recipe(part).files[0] == str(data_root / dataset.samples[part.indices[0]][0])
    assert "not among its 27 samples" in native_recipe(torch.utils.data.Subset(part, [27]))


@pytest.mark.torchvision
def test_a_program_may_ask_for_torchvisions_tensor_class(folder):
    from torchvision import tv_tensors

    with tv_tensors.set_return_type("TVTensor"):
        dataset = folder("[v2.ToImage(), v2.CenterCrop(8)]")
        assert native_recipe(dataset).tensor_class is tv_tensors.Image
        assert_collated_alike(dataset)
        assert_collated_alike(folder("[v2.ToImage(), v2.CenterCrop(8), v2.ToPureTensor()]"))


REASONS = {
    "None": "No step turns the PIL images into tensors.",
    "[v1.Resize(32), v1.ToTensor()]": "No step gives all images one size",
    "[v1.ToTensor(), lambda x: x]": "Step 2, <lambda>, is not one of torchvision's steps",
    "[v2.RandomRotation(5)]": "Step 1, RandomRotation, is not one of",
    "[type('Resize', (v2.Resize,), {})(8)]": "Step 1, Resize, is a subclass of torchvision's Resize.",
    "type('Mine', (v1.Compose,), {})([])": "Step 1, Mine, is a subclass of torchvision's Compose.",
    "[v1.Resize(8, v1.InterpolationMode.BOX)]": "Step 1, Resize, has no native form: 'interpolation' must be one of",
    "[v1.ToTensor(), v1.Resize(8, 0)]": "'nearest' shifts a tensor",
    "[v2.ToImage(), v2.Resize(8, 'bicubic', antialias=False)]": "needs antialias=True",
    "[v1.RandomCrop(8, -1)]": "'padding' must be an integer, 0 or more",
    "[v1.RandomCrop(8, 2, True, padding_mode='reflect')]": "mirrors its own padding",
    "[v2.RandomCrop(8, 2, fill={tv_tensors.Image: 1})]": "'fill' is a dictionary",
    "[v1.Normalize(MEAN, STD)]": "it gets a PIL image",
    "[v1.ToTensor(), v1.ToTensor()]": "it gets a tensor",
    "[v1.ToTensor(), v1.RandAugment()]": "it gets float32, and takes only uint8",
    "[v1.ToTensor(), v1.Normalize(MEAN, STD), v1.ColorJitter(1)]": "floats that are not from 0 to 1",
    "[v2.ToImage(), v2.RandomErasing(value='random')]": "it gets uint8",
    "[v2.ToImage(), v2.ToDtype(torch.bfloat16)]": "converts uint8 to torch.bfloat16",
    "[v2.ToImage(), v2.ToDtype({'others': None})]": "'dtype' is a dictionary",
}


@pytest.mark.torchvision
@pytest.mark.parametrize("steps", REASONS)
def test_a_transform_that_has_no_graph(folder, steps):
    assert REASONS[steps] in native_recipe(folder(steps))


@pytest.mark.torchvision
def test_a_data_set_that_has_no_graph(folder, monkeypatch):
    def first_step(dataset):
        return dataset.transform.transforms[0]

    changes = {
        "a subclass of torchvision's": lambda d, patch: patch(d, "__class__", type("Mine", (type(d),), {})),
        "a target_transform": lambda d, patch: patch(d, "target_transform", float),
        "a loader other than": lambda d, patch: patch(d, "loader", open),
        "torchvision's default": lambda d, patch: patch("torchvision.datasets.folder.pil_loader", lambda path: None),
        "LOAD_TRUNCATED_IMAGES": lambda d, patch: patch("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True),
        "Sample 0 is ('a', 0.5)": lambda d, patch: patch(d, "samples", [("a", 0.5)]),
        "is empty": lambda d, patch: patch(d, "samples", []),
        "'__getitem__' of ImageFolder": lambda d, patch: patch(type(d), "__getitem__", lambda self, index: None),
        "'forward' of RandomResizedCrop": lambda d, patch: patch(first_step(d), "forward", print),
        "'make_params' of": lambda d, patch: patch(type(first_step(d)), "make_params", lambda self, inputs: {}),
        "has a hook": lambda d, patch: first_step(d).register_forward_hook(print),
        "'ratio' was changed": lambda d, patch: patch(first_step(d), "ratio", (1, 1)),
    }
    for reason, change in changes.items():
        dataset = folder("[v2.RandomResizedCrop(8), v2.ToImage()]")
        assert not isinstance(native_recipe(dataset), str)
        with monkeypatch.context() as patches:
            change(dataset, patches.setattr)
            assert reason in native_recipe(dataset)


def test_nothing_imports_torch():
    program = (
        "import sys; from feedline.plugin._torchvision import native_recipe; print(native_recipe([1]));"
        "print({'torch', 'torchvision'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert printed == "The data set is a list, which is not torchvision's ImageFolder.\nset()\n"
