"""Random calls of the operators on tensors, as text, with inputs for them. Not all of them are valid."""

import numpy as np

from tests.support import spread

INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
TYPE_NAMES = {"float32": "FLOAT"}


def constant(dtype):
    return f"types.{TYPE_NAMES.get(dtype, dtype.upper())}"


class Case:
    """`x` is ragged. Its layout, and what else the operators need to know of it, are attributes."""

    def __init__(self, pick):
        self.pick, self.random = pick, np.random.default_rng(pick.getrandbits(32))
        self.layout = pick.choice(["HWC", "HWC", "CHW", "HW", "FHWC", "DHW"])
        self.rank = len(self.layout)
        self.dtype = pick.choice(["uint8", "int16", "float32"])
        self.shapes = [[3 if name == "C" else pick.randint(4, 9) for name in self.layout] for _ in range(3)]
        self.inputs = {"x": (self.samples(self.shapes, self.dtype), self.layout)}

    def samples(self, shapes, dtype):
        return [spread(self.random, shape, dtype) for shape in shapes]

    def given(self, samples):
        self.inputs[name := f"y{len(self.inputs)}"] = samples, ""
        return name

    def numbers(self, draw, count, dtype):
        """A list, or an input with one for each sample."""
        rows = [np.array([draw() for _ in range(count)], dtype) for _ in self.shapes]
        return self.given(rows) if self.pick.random() < 0.4 else rows[0].tolist()

    def axes(self, least=1):
        axes = self.pick.sample(range(self.rank), self.pick.randint(least, self.rank))
        if self.pick.random() < 0.5:
            return f"axis_names={''.join(self.layout[axis] for axis in axes)!r}", len(axes)
        return f"axes={axes}", len(axes)

    def slice(self):
        pick, (axes, count) = self.pick, self.axes()
        whole, fraction = (lambda: pick.randint(0, 3), "int32"), (lambda: pick.uniform(0, 0.5), "float32")
        kinds = {"start": whole, "rel_start": fraction, "shape": whole, "rel_shape": fraction}
        kinds |= {"end": (lambda: pick.randint(5, 12), "int32"), "rel_end": (lambda: pick.uniform(0.8, 1.4), "float32")}
        names = pick.choice(["start", "rel_start"]), pick.choice(["shape", "rel_shape", "end", "rel_end"])
        box = ", ".join(f"{name}={self.numbers(kinds[name][0], count, kinds[name][1])}" for name in names)
        if pick.random() < 0.25:
            draw, dtype = pick.choice([whole, fraction])
            box = ", ".join(f"np.array({[draw() for _ in range(count)]}, {dtype!r})" for _ in range(2))
        policy = pick.choice(["error", "pad", "trim_to_shape", "clamp", "reflect_1001", "reflect_101", "wrap"])
        return f"fn.slice(x, {box}, {axes}, out_of_bounds_policy={policy!r}, fill_values={pick.uniform(0, 99)})"

    def index(self):
        def end():
            return self.pick.choice(["", self.pick.randint(-10, 10), self.given(self.samples([()] * 3, "int8"))])

        def item():
            # DALI fails on an empty range with a longer step.
            ranges = (
                f"{end()}:{end()}:{self.pick.choice([1, -1])}",
                f"{self.pick.randint(-3, 2)}::{self.pick.choice([2, -3])}",
            )
            return self.pick.choice([self.pick.randint(-3, 2), *ranges])

        return f"x[{', '.join(str(item()) for _ in range(self.pick.randint(1, self.rank)))}]"

    def pad(self):
        axes, count = self.axes()
        shape = self.numbers(lambda: self.pick.choice([-1, 1, 7, 12]), count, "int32")
        align = self.numbers(lambda: self.pick.randint(1, 5), count, "int32")
        options = self.pick.sample([f"shape={shape}", f"align={align}", "fill_value=42.7"], self.pick.randint(0, 3))
        return f"fn.pad(x, {', '.join([axes, *options])})"

    def erase(self):
        pick, (axes, count), boxes = self.pick, self.axes(), self.pick.randint(1, 3)
        normalized = pick.random() < 0.5
        top = 1 if normalized else 7
        anchor, shape = (self.numbers(lambda: round(pick.uniform(0, top), 1), count * boxes, "f4") for _ in range(2))
        fill = [5, 6.7, 7] if "C" in self.layout and pick.random() < 0.5 else 99.6
        options = f"normalized={normalized}, centered_anchor={pick.random() < 0.3}, fill_value={fill}"
        return f"fn.erase(x, anchor={anchor}, shape={shape}, {axes}, {options})"

    def reshape(self):
        order, small = self.pick.sample(range(self.rank), self.rank), "fn.cast(x, dtype=types.INT8)"
        return self.pick.choice(
            [
                f"fn.transpose(x, perm={order}, transpose_layout={self.pick.random() < 0.5})",
                f"fn.reshape(x, src_dims={order})",
                f"fn.reshape(x, rel_shape={[1] * self.pick.randint(0, self.rank) + [-1]})",
                f"fn.reinterpret(x, dtype=types.INT8, {self.pick.choice(['', 'shape=[-1]'])})",
                f"fn.expand_dims(x, axes={self.pick.sample(range(self.rank + 2), 2)}, new_axis_names='AB')",
                f"fn.squeeze(x[:1], axis_names={self.layout[0]!r})",
                f"fn.one_hot({small} % 4, num_classes=3, axis={order[0]}, axis_name='K')",
                f"fn.lookup_table({small} % 9, keys=[4, 2, 4], values=[1.4, 2.6, 3], dtype=types.UINT8)",
                "fn.full_like(x, x[0])",
            ]
        )

    def reduce(self):
        options = f"{self.axes(0)[0]}, keep_dims={self.pick.random() < 0.5}"
        name = self.pick.choice(["sum", "min", "max", "mean", "variance", "std_dev"])
        mean = f", fn.reductions.mean(x, {options})" * (name in ("variance", "std_dev"))
        return f"fn.reductions.{name}(x{mean}, {options})"

    def normalize(self):
        options = ["ddof=1", "epsilon=2.5", "scale=3", "shift=-1", self.pick.choice(["mean=20.", "stddev=40."])]
        return f"fn.normalize(x, {', '.join([self.axes()[0], *self.pick.sample(options, 2)])})"

    def join(self):
        return f"fn.{self.pick.choice(['cat', 'stack'])}(x, x[::-1], x, axis={self.pick.randint(-2, 1)})"

    def filter(self):
        shapes = [[self.pick.randint(1, 4), self.pick.randint(1, 4)] for _ in self.shapes]
        weights = self.given([part / 300 for part in self.samples(shapes, "float32")])
        border = self.pick.choice(["101", "1001", "wrap", "clamp", "constant"])
        mode, anchor = self.pick.choice(["same", "valid"]), self.pick.choice([-1, 0, [0, -1]])
        return f"fn.filter(x, {weights}, border={border!r}, mode={mode!r}, anchor={anchor}, dtype=types.FLOAT)"

    def arithmetic(self):
        dtype, sign = self.pick.choice([*INTEGERS, "bool", "float64"]), self.pick.choice([*"+-*/&^", "==", "!="])
        first = self.pick.randint(0, self.rank)
        other = self.given(self.samples([shape[first:] for shape in self.shapes], dtype))
        return self.pick.choice(
            [f"x {sign} {other}", f"math.max({other}, x)", f"fn.cast({other}, dtype={constant(self.dtype)})"]
        )


KINDS = ["slice", "index", "pad", "erase", "reshape", "reduce", "normalize", "join", "filter", "arithmetic"]


def evaluate(package, expression, inputs):
    """The layout and the samples."""

    @package.pipeline_def(batch_size=3, num_threads=1, device_id=None, seed=0)
    def graph():
        scope = {"fn": package.fn, "types": package.types, "math": package.math, "np": np}
        for name, (samples, layout) in inputs.items():
            scope[name] = package.fn.external_source([samples], cycle=True, layout=layout)
        return eval(expression, scope)

    (output,) = graph().run()
    return str(output.layout()), [np.array(output.at(row)) for row in range(3)]
