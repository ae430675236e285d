from pathlib import Path

import pytest

from tests.support import notebooks

pytestmark = pytest.mark.gpu


def test_the_memory_notebook():
    notebook = notebooks.execute(Path(__file__).parents[2] / "notebooks" / "memory.ipynb")
    shown = "\n".join(notebooks.text_of(cell) for cell in notebook.cells if cell.cell_type == "code")
    print(shown)
    for expected in (
        "The peak was reached at Cell In[2]",
        "in autograd graphs",
        "points in distances()",
        "Regained",
    ):
        assert expected in shown
    assert "Warning" not in shown
