"""A dataset whose pipeline takes its inputs from other datasets."""

from feedline.plugin.tf._dataset import DALIDatasetWithInputs
from feedline.plugin.tf._inputs import Input

__all__ = ["DALIDatasetWithInputs", "Input"]
