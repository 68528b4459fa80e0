"""Runs each Python example in the docs and in examples/, and follows the docs' links.

A page's blocks run in order, in an empty folder, and may use what `PRELUDE` defines. A block that cannot run has a line
`<!-- not run: the reason -->` above it, and is only parsed.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch

from aicomp import extensions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?P<excuse> *<!-- not run: [^\n]*\n+)?(?P<margin> *)```python\n(?P<code>.*?)^ *```", re.M | re.S)
PRELUDE = """
import json
from pathlib import Path
import numpy as np
import torch
from torch import nn
import aicomp
model, x = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 32)).eval(), torch.randn(24, 64)
"""

pytestmark = pytest.mark.filterwarnings("error::aicomp.FallbackWarning")


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    """What an example sets ends with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    monkeypatch.setattr(extensions, "KERNELS", {})
    threads = torch.get_num_threads()
    with torch.enable_grad(), torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path):
    text, script = page.read_text(encoding="utf-8"), PRELUDE
    for block in BLOCK.finditer(text):
        code = re.sub(f"^{block['margin']}", "", block["code"], flags=re.M)
        compile(code, page.name, "exec")
        script += "" if block["excuse"] else code
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda example: example.name)
def test_an_example(example):
    runpy.run_path(str(example), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
