"""Run the code of the pages that show their own pictures, and keep those in docs/images/."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parent

for page in ("tutorial", "differences", "forecasts", "how-to/demand"):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    with TemporaryDirectory() as folder, chdir(folder):
        exec("\n".join(examples), {})
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, DOCS / "images" / f"{Path(page).name}-{picture.name}")
