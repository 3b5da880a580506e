"""Write the pages that are made from the code: ``make docs``."""

from pathlib import Path

from docs.generate import composition, reference

for name, maker in ("reference.md", reference), ("composition.md", composition):
    Path(__file__).parents[1].joinpath(name).write_text(maker.page(), encoding="utf-8")
