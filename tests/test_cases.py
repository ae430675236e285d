"""The small inputs in ../shared/cases, each with a question and its right answer."""

import json

import pytest

import gpuprof_ext as gp
from gpuprof_ext.cli import main
from tests.conftest import SHARED

ANSWERS = SHARED / "cases" / "answers.json"
CASES = json.loads(ANSWERS.read_text()) if ANSWERS.is_file() else {}
ABSENT = pytest.param("", marks=pytest.mark.skip(reason="the cases are not in ../shared"))


@pytest.mark.parametrize("name", list(CASES) or [ABSENT])
def test_case(name, capsys):
    case, path = CASES[name], str(ANSWERS.with_name(name))

    def cli(command):
        main([command, path, "--json"])
        return json.loads(capsys.readouterr().out)

    question, names = compile(case["ask"], name, "eval"), {"gp": gp, "cli": cli, "path": path}
    if "t" in question.co_names:
        names["t"] = gp.load(path)
    answer = json.loads(json.dumps(eval(question, names), default=lambda number: number.item()))
    assert answer == case["right"], case["why"]
