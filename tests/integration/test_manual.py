"""The examples in the README and the manual run, and their links resolve.

The Python blocks of a page and the ``bigface`` lines of its shell blocks run in order, in one directory and one
namespace. A block that needs outside infrastructure follows the comment ``<!-- not run: REASON -->``.
"""

import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from bigface.jobs.config import read_job

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK_PATTERN = re.compile(r"(<!-- not run: [^\n]+ -->\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# A page whose examples match this needs real images and the networks. The other pages generate their own data.
IMAGE_INPUT_PATTERN = re.compile(r"photos|\.jpg|job\.toml")
GALLERY_LABELS = ["alice", "bob", "ann", "Ann Lee", *(f"identity-{index}" for index in range(8))]


class CodeBlock(NamedTuple):
    language: str
    source: str
    line_number: int
    """The line of the opening fence."""
    is_skipped: bool


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def parse_blocks(page):
    text = read_page(page)
    return [
        CodeBlock(match[2], match[3], text.count("\n", 0, match.start(3)), is_skipped=bool(match[1]))
        for match in BLOCK_PATTERN.finditer(text)
    ]


def parse_commands(block):
    """Return the arguments of each ``bigface`` line of a shell block."""
    lines = block.source.splitlines() if block.language == "sh" else []
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bigface ")]


def list_runnable_blocks(page):
    blocks = [block for block in parse_blocks(page) if not block.is_skipped]
    return [block for block in blocks if block.language == "python" or parse_commands(block)]


def list_job_files(page):
    return [block.source for block in parse_blocks(page) if block.language == "toml"]


def read_prose(page):
    """Return the text of ``page`` without its code blocks."""
    return BLOCK_PATTERN.sub("", read_page(page))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of ``page``."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def copy_images(paths, output_directory):
    output_directory.mkdir(parents=True)
    for number, path in enumerate(paths, start=1):
        shutil.copy(path, output_directory / f"{number}.jpg")


@pytest.fixture(scope="module")
def example_inputs(lfw, tmp_path_factory):
    """A directory with every input file that the examples name."""
    directory = tmp_path_factory.mktemp("example-inputs")
    image_lists = [sorted(path.glob("*.jpg")) for path in sorted(lfw.iterdir())]
    identities = [paths for paths in image_lists if len(paths) == 10]
    for label, paths in zip(GALLERY_LABELS, identities, strict=False):
        copy_images(paths, directory / "photos" / label)

    carol_paths = identities[-1]
    copy_images(carol_paths[:4], directory / "carol-photos")
    copy_images(carol_paths[4:7], directory / "new-photos")
    shutil.copy(carol_paths[7], directory / "a.jpg")
    shutil.copy(carol_paths[8], directory / "b.jpg")

    group_image = Image.new("RGB", (500, 250))
    group_image.paste(Image.open(identities[0][0]), (0, 0))
    group_image.paste(Image.open(carol_paths[9]), (250, 0))
    group_image.save(directory / "party.jpg")

    (directory / "pairs.txt").write_text("2 1\nalice 1 2\nalice 1 bob 1\nbob 1 2\nbob 2 ann 1\n")
    (directory / "job.toml").write_text(list_job_files("docs/jobs.md")[0])
    copy_images(identities[0][:3], directory / "deploy/data/photos/alice")
    copy_images(identities[1][:3], directory / "deploy/data/photos/bob")
    shutil.copy(ROOT / "deploy/job.toml", directory / "deploy")
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_blocks(page)])
def test_examples_run(page, cli, request, tmp_path, monkeypatch):
    blocks = list_runnable_blocks(page)
    if any(IMAGE_INPUT_PATTERN.search(block.source) for block in blocks):
        shutil.copytree(request.getfixturevalue("example_inputs"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if block.language == "python":
            # The padding makes the line numbers in a traceback those of the page.
            padded_source = "\n" * block.line_number + block.source
            exec(compile(padded_source, ROOT / page, "exec"), namespace)
        for arguments in parse_commands(block):
            result = cli(*arguments)
            assert result.code == 0, f"bigface {shlex.join(arguments)}: {result.err}"


@pytest.mark.parametrize("page", [page for page in PAGES if list_job_files(page)])
def test_job_files_are_valid(page, tmp_path):
    for source in list_job_files(page):
        is_fragment = "store" not in tomllib.loads(source)
        required_keys = 'store = "faces.zarr"\nmodels = "models"\n' if is_fragment else ""
        job_path = tmp_path / "job.toml"
        job_path.write_text(required_keys + source)
        read_job(job_path)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        relative_path, _, anchor = target.partition("#")
        target_path = (ROOT / page).parent / relative_path if relative_path else ROOT / page
        assert target_path.exists(), target
        if anchor:
            assert anchor in list_anchors(target_path), target


@pytest.mark.parametrize("page", PAGES)
def test_mentioned_source_files_exist(page):
    for path in re.findall(r"`([\w/]+/\w+\.pyi?)`", read_prose(page)):
        assert (ROOT / path).exists() or (ROOT / "bigface" / path).exists(), path
