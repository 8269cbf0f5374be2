"""What the tests send to pools. It imports little, since each pool imports it again."""

import numpy as np

COUNT = 21  # steps of 4 end with one sample, so that a second rank has none; steps of 8 end with 3 and 2


class Numbered:
    """Each sample has a random draw, which differs between epochs."""

    def __init__(self, count=COUNT, bad=None):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.bad:
            raise ValueError("no good")
        features = np.float32([np.sin(index), np.cos(index), np.random.random()])
        return {"features": features, "number": index, "label": index % 3, "as_read": np.int32([index % 3])}
