"""`fn.python_function` and `fn.dl_tensor_python_function`"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._core.schema import check_value
from feedline._graph.nodes import Operand, at_the_callers_line
from feedline._graph.user_code import add_code_node
from feedline.errors import ArgumentError

MOST_OUTPUTS = 256
FUNCTION_OPERATORS = ("python_function", "dl_tensor_python_function")


def python_function(
    *inputs: Operand,
    function: Callable[..., Any] | str | None = None,
    num_outputs: int = 1,
    batch_processing: bool = False,
    parallel: bool = False,
    output_layouts: str | Sequence[str] | None = None,
    output_dtypes: Any = None,
    output_ndims: int | Sequence[int] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Call a Python function on one sample at a time. docs/guides/custom-code.md has the rules.

    Args:
        inputs: The function gets its own copy of a sample of each, as a NumPy array. If it has a parameter `rng`, that
            is a `numpy.random.Generator` seeded for the sample.
        function: A callable, or its import path "package.module:name". A callable travels with the pipeline,
            unless the workers allow its package.
        num_outputs: The function returns a tuple of this many arrays, and a list of nodes is returned.
        batch_processing: Call it once a batch, with lists of samples, for lists of samples.
        parallel: In-process too, call it in a pool of processes, as a worker does. It must keep no state.
        output_layouts: One layout for all outputs, or a list for the first ones.
        output_dtypes: One type for all outputs, or one for each.
        output_ndims: Likewise, their numbers of axes. What is not declared is learnt from its first result.
        kwargs: Keyword arguments for the function: JSON values, or nodes.
        options: `seed`, `timeout`, `name`, `device`, and DALI's tuning arguments.
    """
    options |= {"batch_processing": batch_processing, "parallel": parallel, "kwargs": kwargs}
    options |= {"output_layouts": output_layouts, "output_dtypes": output_dtypes, "output_ndims": output_ndims}
    return _add_function("python_function", inputs, function, num_outputs, options)


def dl_tensor_python_function(
    *inputs: Operand,
    function: Callable[..., Any] | str | None = None,
    num_outputs: int = 1,
    batch_processing: bool = True,
    **options: Any,
) -> Any:
    """As `python_function`, but the function gets DLPack capsules in host memory, and may return such capsules.

    Args:
        inputs: The function gets its own copies of their samples.
        function: A callable, or its import path "package.module:name".
        num_outputs: The function returns a tuple of this many, and a list of nodes is returned.
        batch_processing: Call it once a batch, with lists of samples, for lists of samples.
        options: The other arguments of `python_function`, and `synchronize_stream`, which has no effect.
    """
    options |= {"batch_processing": batch_processing}
    return _add_function("dl_tensor_python_function", inputs, function, num_outputs, options)


def _add_function(op: str, inputs: Sequence[Operand], function: Any, num_outputs: int, args: dict[str, Any]) -> Any:
    with at_the_callers_line(f"fn.{op}"):
        if num_outputs == 0:
            raise ArgumentError("'num_outputs' is 0, but only nodes that an output depends on are run. Return a value.")
        count = check_value("num_outputs", num_outputs, "int", minimum=1, maximum=MOST_OUTPUTS)
        args |= declared_outputs(count, *map(args.get, ("output_layouts", "output_dtypes", "output_ndims")))
    kwargs = args.pop("kwargs", None)
    return add_code_node(op, "function", function, inputs, kwargs, args | {"num_outputs": count})


def declared_outputs(count: int, layouts: str | Sequence[str] | None, dtypes: Any, ndims: Any) -> dict[str, Any]:
    """A node's arguments, with a layout for each output."""
    given = check_value("output_layouts", layouts or "", "str", many=True)
    fitted = fitted_layouts(given * count if isinstance(layouts, str) else given, count)
    return {"output_layouts": fitted, "output_dtypes": dtypes, "output_ndims": ndims}


def fitted_layouts(layouts: list[str], count: int) -> list[str]:
    if len(layouts) > count:
        raise ArgumentError(f"'output_layouts' has {len(layouts)} items, but 'num_outputs' is {count}.")
    return layouts + [""] * (count - len(layouts))
