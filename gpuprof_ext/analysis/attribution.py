"""Which line, range, operator and step caused the GPU's work.

All follow the launch, not the clock: work is charged to where its host call was made, however late it ran.
"""

from .lines import LineRow, line_rows
from .scopes import OperatorRow, RangeRow, operator_rows, range_rows
from .steps import StepRow, StepSpread, step_rows, step_spread

__all__ = [
    "LineRow",
    "OperatorRow",
    "RangeRow",
    "StepRow",
    "StepSpread",
    "line_rows",
    "operator_rows",
    "range_rows",
    "step_rows",
    "step_spread",
]
