"""Store, evaluate, train, identify and enroll, with synthetic faces."""

import tempfile
from pathlib import Path

import bigface as bf

# The images are ordered by identity. The last identity is not in the training set.
images, labels = bf.synthetic_faces(people=30, each=10)
training_rows = slice(0, 290)
enrollment_images = images[290:298]
probe = images[299]

with tempfile.TemporaryDirectory() as output_directory:
    store_path = Path(output_directory, "faces.zarr")
    model_path = Path(output_directory, "model")

    # With your own image files: faces = bf.ingest("photos", store_path)
    faces = bf.FaceSet.from_arrays(images[training_rows], labels[training_rows], store_path)
    print(bf.evaluate(faces, train_per_person=5, repeats=3))

    bf.save(bf.Recognizer().fit(faces), model_path)
    recognizer = bf.load(model_path)
    print("Before enrolling:", recognizer.identify(probe)[0].person)
    recognizer.enroll(enrollment_images, "newcomer")
    print("After enrolling:", recognizer.identify(probe)[0].person)

    # Each method is also a scikit-learn transformer. For a face set, transform returns a lazy Dask array.
    print(bf.DLDAQR().fit(faces).transform(faces))
