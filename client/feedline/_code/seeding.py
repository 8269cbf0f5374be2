"""Seeds the random generators that a user's code draws from. How is part of the checkpoint format."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_BITS_32, _BITS_64 = 2**32 - 1, 2**64 - 1
# Odd, so that each generator gets another seed from one key.
_STEP = 0x9E3779B97F4A7C15


def seed_all(key: int, held: Sequence[Any]) -> None:
    """Those of `random`, NumPy and torch, and those that the code holds."""
    random.seed(key)
    # Each of these two takes 32 bits, and they would draw alike from the same.
    np.random.seed(key & _BITS_32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key >> 32)  # torch.manual_seed takes far longer, for its GPUs
    for generator in held:
        key = (key + _STEP) & _BITS_64
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed(key & _BITS_32)
        elif isinstance(generator, random.Random):
            generator.seed(key)
        else:
            generator.manual_seed(key)


@contextlib.contextmanager
def seeded(key: int, held: Sequence[Any]) -> Iterator[None]:
    """Seed as a pool does, and afterwards put every generator back where it was."""
    generators, entropy = _all(held), vars(np.random.bit_generator)["randbits"]
    states = list(map(generator_state, generators))
    try:
        seed_new_generators_from_random()
        seed_all(key, held)
        yield
    finally:
        vars(np.random.bit_generator)["randbits"] = entropy
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def next_draws(held: Sequence[Any]) -> list[float]:
    """A number from each generator, which shows whether it has been used since it was seeded."""
    return [one.random() if hasattr(one, "random") else _torch_draw(one) for one in _all(held)]


def _all(held: Sequence[Any]) -> list[Any]:
    torch = sys.modules.get("torch")
    return [random, np.random, *([torch.default_generator] if torch else []), *held]


def _torch_draw(generator: Any) -> float:
    return sys.modules["torch"].rand((), generator=generator).item()


def seed_new_generators_from_random() -> None:
    """So that `np.random.default_rng()` in a sample's code follows from the sample's key too."""
    vars(np.random.bit_generator)["randbits"] = random.getrandbits
