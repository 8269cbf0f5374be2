"""Runs one operator in Feedline or in DALI."""

import numpy as np


def run(package, op, options, samples, layout):
    options = {k: getattr(package.types, v) if str(v).startswith("INTERP_") else v for k, v in options.items()}

    @package.pipeline_def(batch_size=len(samples), num_threads=1, device_id=None, seed=0)
    def graph():
        return getattr(package.fn, op)(package.fn.external_source(lambda: samples, layout=layout), **options)

    (output,) = graph().run()
    return [np.array(output.at(i)) for i in range(len(samples))], str(output.layout())
