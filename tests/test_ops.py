"""Every op against live PyTorch. The table is the `CASES` of each file in cases/."""

import importlib
from pathlib import Path

import pytest

from oracle import check

TABLE = [
    pytest.param(case, form, id=f"{path.stem}-{case.name}-{form}")
    for path in sorted(Path(__file__).with_name("cases").glob("*.py"))
    for case in importlib.import_module(f"cases.{path.stem}").CASES
    for form in case.forms()
]


@pytest.mark.parametrize(("case", "form"), TABLE)
def test_op(case, form):
    check(case, form)
