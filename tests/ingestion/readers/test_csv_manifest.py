"""CSV lists of image paths and labels, in the dialects that spreadsheets and editors write."""

import pytest
from helpers import write_images

import bigface as bf

LABELS = ["007", "Lee, Zo\u00eb", "NA"]
PLAIN_CSV = 'path,person,camera\nimg/a/1.png,007,1\nimg/a/2.png,"Lee, Zo\u00eb",2\nimg/b c/1.png,NA,1\n'
ROWS = [["img/a/1.png", "007", "1"], ["img/a/2.png", "Lee, Zo\u00eb", "2"], ["img/b c/1.png", "NA", "1"]]


def format_rows(separator, header=("path", "person", "camera"), columns=(0, 1, 2), quote=""):
    """Return the given ``columns`` of `ROWS` as text, below ``header`` unless that is None."""
    rows = [[row[index] for index in columns] for row in ROWS]
    if header:
        rows.insert(0, header)
    return "".join(separator.join(quote + cell + quote for cell in row) + "\n" for row in rows)


EQUIVALENT_FILES = {
    "clean": PLAIN_CSV.encode(),
    "byte order mark": PLAIN_CSV.encode("utf-8-sig"),
    "CRLF": PLAIN_CSV.replace("\n", "\r\n").encode(),
    "CR": PLAIN_CSV.replace("\n", "\r").encode(),
    "no last line end": PLAIN_CSV.strip().encode(),
    "Excel's Unicode text": format_rows("\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": format_rows(";").encode(),
    "sep= line": ("sep=;\n" + format_rows(";")).encode(),
    "all quoted": format_rows(", ", quote='"').encode(),
    "padded": format_rows(" | ").encode(),
    "capitals": format_rows(";", (" File Name", "LABEL ", "camera")).encode(),
    "reordered": format_rows(";", ("camera", "Name", "Image"), (2, 1, 0)).encode(),
    "other headings": format_rows(";", ("Datei", "Wer"), (0, 1)).encode(),
    "OpenCV": format_rows(";", None, (0, 1)).encode(),
    "label first": format_rows("\t", None, (1, 0)).encode(),
    "title": ("Staff photos,,\nExported, 2 Jan\n\n" + PLAIN_CSV).encode(),
    "empty rows": PLAIN_CSV.replace("\n", "\n\n,,\n").encode(),
    "empty columns": PLAIN_CSV.replace("\n", ",,\n").encode(),
    "comments": PLAIN_CSV.replace("\n", "\n# checked\n").encode(),
    "header twice": PLAIN_CSV.replace("\nimg/b", "\npath,person,camera\nimg/b").encode(),
    "backslashes": PLAIN_CSV.replace("/", "\\").encode(),
    "no-break space": PLAIN_CSV.replace(", Z", ",\u00a0Z").encode(),
    "decomposed": PLAIN_CSV.replace("\u00eb", "e\u0308").encode(),
}

INVALID_FILES = {
    "Windows code page": (PLAIN_CSV.encode("cp1252"), "--encoding windows-1252"),
    "UTF-16 without a mark": (PLAIN_CSV.replace("\u00eb", "e").encode("utf-16-le"), "is not utf-8"),
    "unquoted comma": (PLAIN_CSV.replace('"', "").encode(), "4 cells on line 3"),
    "open quote": (PLAIN_CSV.replace('\u00eb"', "\u00eb").encode(), "quote that is not closed"),
    "no label": (PLAIN_CSV.replace("007", "").encode(), "has no label on line 2"),
    "no path": (PLAIN_CSV.replace("img/a/1.png", "").encode(), "no path on line 2"),
    "missing first file": (format_rows(";", None, (0, 1)).replace("a/1", "a/9").encode(), "img/a/9.png does not exist"),
    "unclear label": (format_rows(";", ("path", "who", "camera")).encode(), "--label .* one of: who, camera"),
    "a line of 2 MB": ((PLAIN_CSV + "x" * 2_000_000).encode(), "Line 5 .* more than 100,000 characters"),
    "an unclosed quote before 2 MB": (('"' + ("x" * 50_000 + "\n") * 40).encode(), "has both the path"),
    "empty": (b"", "has both the path of an image and a label"),
}


@pytest.fixture
def ingest(tmp_path):
    write_images(tmp_path / "img", bf.synthetic_faces(3, 1, size=(8, 8))[0], ["a", "a", "b c"])

    def ingest_content(content, **options):
        (tmp_path / "list.CSV").write_bytes(content)
        return bf.ingest(tmp_path / "list.CSV", tmp_path / "faces", **options)

    return ingest_content


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_all_dialects_give_the_same_rows(ingest, variant):
    faces = ingest(EQUIVALENT_FILES[variant])
    assert faces.labels.tolist() == LABELS
    assert faces.column("file").tolist() == [row[0] for row in ROWS]


@pytest.mark.parametrize("variant", INVALID_FILES)
def test_invalid_list_error_names_the_cause(ingest, variant):
    content, message = INVALID_FILES[variant]
    with pytest.raises(bf.InputError, match=message):
        ingest(content)


def test_label_option_selects_a_column_and_keeps_the_others(ingest):
    faces = ingest(PLAIN_CSV.encode("cp1252"), label="Camera", encoding="windows-1252")
    assert faces.labels.tolist() == ["1", "2", "1"]
    assert faces.column("person").tolist() == LABELS


def test_absolute_paths_are_read(ingest, tmp_path):
    assert ingest(PLAIN_CSV.replace("img/", f"{tmp_path}/img/").encode()).labels.tolist() == LABELS


def test_oversized_first_line_is_rejected(ingest):
    with pytest.raises(bf.InputError, match=r"Line 1 .* more than"):
        ingest(b"x" * 100_000_000)
