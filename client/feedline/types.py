"""Element types, constants, interpolations, colour spaces and layouts, under DALI's names and numbers."""

import enum
from typing import TYPE_CHECKING, Any

from feedline._core.enums import DALIDataType as DALIDataType
from feedline._core.enums import DALIImageType as DALIImageType
from feedline._core.enums import DALIInterpType as DALIInterpType
from feedline._core.enums import to_numpy_type as to_numpy_type
from feedline._core.schema import ENUMS, check_value
from feedline._graph.constants import ScalarConstant as ScalarConstant
from feedline._graph.external_source import BatchInfo as BatchInfo
from feedline._graph.external_source import SampleInfo as SampleInfo
from feedline._graph.nodes import Constant as Constant
from feedline._porting.modules import other_names

# Reprs and users' pickles then name this module, and not a private one that may move.
DALIDataType.__module__ = DALIImageType.__module__ = DALIInterpType.__module__ = to_numpy_type.__module__ = __name__
BatchInfo.__module__ = SampleInfo.__module__ = Constant.__module__ = ScalarConstant.__module__ = __name__

NO_TYPE, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT16, FLOAT, FLOAT64, BOOL = DALIDataType
INTERP_NN, INTERP_LINEAR, INTERP_CUBIC, INTERP_LANCZOS3, INTERP_TRIANGULAR, INTERP_GAUSSIAN = DALIInterpType
RGB, BGR, GRAY, YCbCr, ANY_DATA, RAW = DALIImageType

NHWC = "HWC"
NCHW = "CHW"
NFHWC = "FHWC"
NFCHW = "FCHW"
SAME = ""

CPU_ONLY_DEVICE_ID = -99999

TensorLayout = str
PipelineAPIType = enum.Enum("PipelineAPIType", "BASIC ITERATOR SCHEDULED", start=0)

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)


def to_dali_type(framework_type: Any) -> DALIDataType:
    """Return the DALIDataType of a NumPy type or a PyTorch one."""
    if type(framework_type).__module__ == "torch":
        framework_type = str(framework_type).removeprefix("torch.")
    return DALIDataType(ENUMS["dtype"][check_value("framework_type", framework_type, "dtype")])
