"""The ``demo`` command: ingestion, training and identification on synthetic faces, offline."""

from pathlib import Path
from typing import Annotated

from typer import Option

import bigface
from bigface.cli.common_options import Json
from bigface.cli.output import print_result

_ENROLLED_IDENTITY_COUNT = 40
_NON_MATED_IDENTITY_COUNT = 10
_TRAINING_IMAGES_PER_IDENTITY = 8
_IMAGES_PER_IDENTITY = 12


def demo(
    keep: Annotated[
        Path | None, Option(metavar="FOLDER", help="Leave the photos, the store and the model here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw synthetic faces, then ingest, train and identify."""
    from bigface.storage.temporary import create_temporary_directory

    def print_step(message: str) -> None:
        if not as_json:
            print(message, flush=True)

    with create_temporary_directory() as temporary_directory:
        directory = keep or temporary_directory
        image_count = _write_synthetic_images(directory)
        print_step(
            f"Drew {image_count} synthetic face-like images. They show no real person, and are easier than real faces."
        )

        faces = bigface.ingest(directory / "photos", directory / "faces.zarr", append=True)
        print_step(f"Ingested {len(faces)} images of {len(faces.people)} people.")
        bigface.save(bigface.Recognizer().fit(faces), directory / "model")
        print_step("Trained on gradient features, and saved the model.")

        recognizer = bigface.load(directory / "model")
        mated_paths = sorted(directory.glob("new/*/*.png"))
        mated_results = recognizer.identify(mated_paths)
        non_mated_results = recognizer.identify(directory / "strangers")
    labeled_results = list(zip(mated_results, (path.parent.name for path in mated_paths), strict=True))
    summary = {
        "synthetic": True,
        "new_images": len(mated_paths),
        "rank1": sum(result.matches[0].person == label for result, label in labeled_results) / len(mated_paths),
        "named": sum(result.person == label for result, label in labeled_results),
        "stranger_images": len(non_mated_results),
        "rejected": sum(result.person is None for result in non_mated_results),
    }
    template = (
        "Named {named} of {new_images} new images (rank-1 {rank1:.1%}), "
        "and turned away {rejected} of {stranger_images} images of strangers."
    )
    print_result(summary, as_json, template.format(**summary))


def _write_synthetic_images(directory: Path) -> int:
    """Write training images, mated probes and non-mated probes under ``directory``, and return their total number."""
    from PIL import Image

    identity_count = _ENROLLED_IDENTITY_COUNT + _NON_MATED_IDENTITY_COUNT
    images, labels = bigface.synthetic_faces(identity_count, _IMAGES_PER_IDENTITY, size=(64, 64))
    for row_index, (image, label) in enumerate(zip(images, labels, strict=True)):
        identity_index, image_index = divmod(row_index, _IMAGES_PER_IDENTITY)
        if identity_index >= _ENROLLED_IDENTITY_COUNT:
            subset_name = "strangers"
        elif image_index < _TRAINING_IMAGES_PER_IDENTITY:
            subset_name = "photos"
        else:
            subset_name = "new"
        identity_directory = directory / subset_name / label
        identity_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(identity_directory / f"{image_index}.png")
    return len(images)


COMMANDS = (demo,)
