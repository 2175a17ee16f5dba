"""Run the tutorial's code, and keep the pictures that it saves in docs/images/."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parent

tutorial = (DOCS / "tutorial.md").read_text(encoding="utf-8")
examples = re.findall(r"^```python\n(.*?)^```", tutorial, re.DOTALL | re.MULTILINE)
with TemporaryDirectory() as folder, chdir(folder):
    exec("\n".join(examples), {})
    for picture in Path(folder).glob("*.png"):
        shutil.copy(picture, DOCS / "images" / f"tutorial-{picture.name}")
