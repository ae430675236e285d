"""The notebook's own last assertion is that every remedy helps."""

from pathlib import Path

import pytest

from tests.support.notebooks import execute

pytestmark = pytest.mark.gpu
pytest.importorskip("torch")


def test_every_remedy_in_slow_training_helps():
    execute(Path(__file__).parents[3] / "notebooks" / "slow_training.ipynb")
