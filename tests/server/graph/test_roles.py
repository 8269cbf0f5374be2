import pytest

from feedline._graph.catalogue import catalogue

MEASURES = (
    "shapes",
    "get_property",
    "peek_image_shape",
    "nonsilent_region",
    "roi_random_crop",
    "reductions.",
    "segmentation.random_",
)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("reader", ("readers.", "experimental.readers.")),
        ("decoder", "decoders."),
        ("random", "random."),
        ("arithmetic", "math."),
        ("conditional", "conditional."),
        ("measure", MEASURES),
    ],
)
def test_an_operator_inherits_or_declares_its_role_and_the_client_has_it(role, names):
    with_role = [name for name, schema in catalogue().items() if schema.role == role]
    assert with_role
    assert with_role == [name for name in catalogue() if name.startswith(names)]
