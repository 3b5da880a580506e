"""The generated pages are current, links lead somewhere, and notebooks are committed as run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def read(path):
    return path.read_text(encoding="utf-8")


def prose(path):
    if path.suffix == ".ipynb":
        cells = json.loads(read(path))["cells"]
        return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", read(path), flags=re.DOTALL)


def test_the_reference_is_current():
    assert read(ROOT / "docs/reference.md") == reference.page(), "run make docs"


def test_the_table_of_what_composes_is_current():
    # It runs pytest's collection, and so needs a process of its own.
    code = "from docs.generate import composition; print(composition.page(), end='')"
    made = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert read(ROOT / "docs/composition.md") == made.stdout, "run make docs"


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES + NOTEBOOKS:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target, anchors = page.parent / name if name else page, set()
            if anchor and target.exists():
                for heading in re.findall(r"^#+ (.*)", prose(target), re.MULTILINE):
                    reference.anchor(heading, anchors)
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page_and_notebook():
    paths = [path.relative_to(ROOT).as_posix() for path in PAGES[1:] + NOTEBOOKS]
    assert not [path for path in paths if f"]({path})" not in read(PAGES[0])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_holds_one_clean_run_with_its_plots(path):
    cells = [cell for cell in json.loads(read(path))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    # Warnings and tracebacks hold the paths of the machine that ran them.
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
