"""What all operators that run a user's code share."""

import json
from typing import Any, ClassVar

from feedline._core.schema import brief
from feedline._graph.user_code import check_path
from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg
from feedline_server.graph.trials import TypedByTrial
from feedline_server.ops.random.base import RandomOperator
from feedline_server.user_code.packages import Package


class UserCode(TypedByTrial, RandomOperator):
    """Making and checking one imports nothing, so the control plane can do it. Only `take` brings in the code.

    engine/user_code.py finds its `results`, and asks for `declared_results` only after `take`.
    """

    path_argument: ClassVar[str]
    package: Package  # given with the code

    @property
    def path(self) -> str:
        return getattr(self, self.path_argument)

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    def check(self) -> None:
        check_path(self.path_argument, self.path)

    def take(self, code: Any) -> None:
        """Keep what `path` stands for, or raise ArgumentError if it does not suit the node."""
        raise NotImplementedError


class TakesKeywords(UserCode):
    kwargs: str = Arg("str", "Keyword arguments. Python takes a dictionary, and JSON the text of an object.", "{}")
    input_names: list[str] = Arg(
        "str", "In JSON: the keywords that the last inputs stand for. Python takes nodes in `kwargs`.", [], many=True
    )

    @property
    def positional(self) -> int:
        """How many inputs are not keyword arguments."""
        return len(self.node.inputs) - len(self.input_names)

    def check(self) -> None:
        super().check()
        try:
            constants = self.constants()
        except (ValueError, RecursionError):
            constants = None
        if not isinstance(constants, dict):
            raise ArgumentError(f"'kwargs' must be the text of a JSON object, not {brief(self.kwargs)}.")
        names = self.input_names
        if self.positional < 0 or len({*names, *constants}) != len(names) + len(constants):
            raise ArgumentError(
                f"'input_names' is {brief(names)}. It needs an input for each name, and no name twice or in 'kwargs'."
            )

    def constants(self) -> Any:
        """Made anew each time, since the code may change them."""
        return json.loads(self.kwargs)
