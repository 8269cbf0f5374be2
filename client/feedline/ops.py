"""The operators as classes, under DALI's present and older names: `ops.readers.File`, `ops.ImageDecoder`, and so on.

Each is made from its function in `fn` when it is first asked for, as is each group such as `ops.readers`.
"""

from feedline._porting.classes import Compose as Compose
from feedline._porting.classes import Operator as Operator
from feedline._porting.classes import fill_group

fill_group(globals(), "")
