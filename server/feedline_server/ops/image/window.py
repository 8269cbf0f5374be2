"""The arguments that place a window of a given size, which the cropping operators and decoders share."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Operator
from feedline_server.ops.common.convert import round_half_away
from feedline_server.ops.image.base import refuse_huge


def _position(axis: str) -> PerSample:
    doc = f"Where the window lies along {axis}: 0 at the start, 1 at the end."
    return Arg("float", doc, 0.5, per_sample=True, minimum=0, maximum=1)


class CropWindow(Operator):
    """Extents and corners have a row for each sample, and columns for D, H and W."""

    crop: PerSample = Arg(
        "float", "The window's height and width, or depth, height and width.", many=True, per_sample=True, minimum=0
    )
    crop_d: PerSample = Arg("float", "The window's depth; 0 keeps all.", 0.0, per_sample=True, minimum=0)
    crop_h: PerSample = Arg("float", "The window's height; 0 keeps all.", 0.0, per_sample=True, minimum=0)
    crop_w: PerSample = Arg("float", "The window's width; 0 keeps all.", 0.0, per_sample=True, minimum=0)
    crop_pos_x = _position("W")
    crop_pos_y = _position("H")
    crop_pos_z = _position("D")
    rounding: str = Arg("str", "How the window's start becomes a whole number.", "round", choices=["round", "truncate"])

    def check(self) -> None:
        super().check()
        self.refuse_together("crop", "crop_d crop_h crop_w")

    def window_size(self, batch: Batch | None, whole: np.ndarray, layout: str) -> np.ndarray:
        size = np.trunc(self._wanted_window(batch))
        size = np.where(size == 0, whole, size)
        if "D" not in layout:
            size[:, 0] = 1
        refuse_huge(size)
        return size

    def window_corner(self, batch: Batch, whole: np.ndarray, size: np.ndarray) -> np.ndarray:
        positions = np.stack([p.values(batch) for p in (self.crop_pos_z, self.crop_pos_y, self.crop_pos_x)], axis=1)
        corner = positions * (whole - size)
        return (round_half_away(corner) if self.rounding == "round" else np.trunc(corner)).astype(np.int64)

    def _wanted_window(self, batch: Batch | None) -> np.ndarray:
        if not self.crop.given:
            return np.stack([size.values(batch) for size in (self.crop_d, self.crop_h, self.crop_w)], axis=1)
        if batch is None and self.crop.ref and self.crop.length is None:
            return np.full((1, 3), np.nan)
        values = self.crop.values(batch)
        if values.shape[1] not in (2, 3):
            raise ArgumentError(f"'crop' has {values.shape[1]} values. Give height and width, with depth first if any.")
        return np.pad(values, ((0, 0), (3 - values.shape[1], 0)))


def require_fit(size: np.ndarray, whole: np.ndarray, layout: str, advice: str) -> None:
    def shown(extents: np.ndarray) -> str:
        sides = extents[0 if "D" in layout else 1 :]
        return "x".join("?" if np.isnan(side) else f"{side:.0f}" for side in sides)

    refuse_rows(
        size > whole, lambda row: f"a {shown(size[row])} window does not fit a {shown(whole[row])} image. {advice}"
    )
