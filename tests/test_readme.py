"""The README's example, typed into a new notebook."""

import re
from pathlib import Path

import pytest

from tests.kernel import Kernel

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_example_gives_the_verdict_that_is_printed(tmp_path):
    start, mistake = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    [verdict] = re.findall(r"```text\n(.*?)\n```", README, re.DOTALL)
    kernel = Kernel(tmp_path)
    try:
        assert kernel.run(start).error is None
        text = kernel.run(mistake).text.replace("In[3]", "In[2]")  # the kernel has had a cell before
        assert text.startswith(verdict)
    finally:
        kernel.close()
