"""Print pip constraints that pin each dependency to the lowest version that pyproject.toml allows."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if match := re.fullmatch(r"([\w-]+)(?:\[.*\])?>=(.+)", requirement):
        print(f"{match[1]}=={match[2]}")
