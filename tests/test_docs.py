"""The manual's Python examples run as they stand."""

import re
from pathlib import Path

import pytest

from ranks import launch

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *[ROOT / f"docs/{name}.md" for name in ("porting", "parallel", "inspecting", "quantization")],
]
EXAMPLES = [
    pytest.param(code, id=f"{page.name} {number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(code)
    job = launch(script, ranks=2 if "init_process_group" in code else 1)
    assert job.status == 0, job.text
