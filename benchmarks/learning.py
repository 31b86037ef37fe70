"""The accuracy that the default training adds to a descriptor, and the robustness of its threshold to faulty data.

Run ``python -m benchmarks.learning DATA [--lfw DIRECTORY] [TABLE...]``. Seeds 0 and 1 were used to tune the defaults.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from scipy.io import loadmat

import bigface as bf
from benchmarks.face_sets import FaceSetCache
from benchmarks.tables import print_header, print_number_row
from bigface.execution.labels import EncodedLabels

FAULTS = ("Clean", "1% of labels wrong", "A photo under two names", "A person under two names", "Blank frames")


def iter_rngs(seed, count):
    """Yield one independent random generator for each of ``count`` repetitions."""
    return (np.random.default_rng([seed, repetition]) for repetition in range(count))


def draw_split(y, train_count_per_identity, rng):
    """Return a mask of random training rows, and the rank of each row's identity in a random order of identities."""
    labels = EncodedLabels.from_values(y)
    train_mask = labels.rank_within_class(rng.permutation(len(labels))) < train_count_per_identity
    identity_ranks = rng.permutation(len(labels.classes))[labels.indices]
    return train_mask, identity_ranks


def measure_tpir_and_fpir(recognizer, mated_probes, true_labels, non_mated_probes, aliases=None):
    """Return TPIR and FPIR in percent. ``aliases`` maps a predicted label to the true label that it counts as."""
    aliases = aliases or {}
    predictions = [aliases.get(result.person, result.person) for result in recognizer.identify(mated_probes, 1)]
    accepted_mask = [result.person is not None for result in recognizer.identify(non_mated_probes, 1)]
    return 100 * np.mean(np.array(predictions, object) == true_labels), 100 * np.mean(accepted_mask)


@cache
def compute_unmodified_descriptors(faces):
    """Return the network's output on the stored crops, without the mirroring and brightening of stored descriptors."""
    blocks = faces.images.blocks.ravel()
    return np.vstack([faces.reader.compute_descriptors(block.compute(), unmodified=True) for block in blocks])


def measure_matcher_errors(faces, train_count_per_identity, rngs):
    """Return the mean error in percent of four untrained matchers and of the default recognizer, with shape (5,)."""
    contenders = [
        ("none", match, X) for X in (compute_unmodified_descriptors(faces), faces) for match in ("nearest", "centre")
    ]
    contenders.append(("auto", "auto", faces))
    y = faces.labels
    errors_by_split = []
    for rng in rngs:
        train_mask, _ = draw_split(y, train_count_per_identity, rng)
        errors = []
        for method, match, X in contenders:
            recognizer = bf.Recognizer(method, match=match, false_accept=None).fit(X[train_mask], y[train_mask])
            errors.append(100 - 100 * recognizer.score(X[~train_mask], y[~train_mask]))
        errors_by_split.append(errors)
    return np.mean(errors_by_split, axis=0)


def print_gain_table(face_sets, seed):
    """Compare the error of the default recognizer with that of cosine matching on unmodified and stored descriptors."""
    print_header(
        "Error, %", "Plain, nearest photo", "Plain, centres", "Stored, nearest photo", "Stored, centres", "bigface"
    )
    main_cases = [("pie.zip", 3), ("pie.zip", 10), ("hard-light.zip", 2), ("hard-light.zip", 5), ("lfw-16", 5)]
    error_ratios = []
    for name, train_count in [*main_cases, ("ORL_32x32", 2), ("Yale_32x32", 2), ("lfw-small.zip", 2)]:
        faces = face_sets.load_lfw_subset() if name == "lfw-small.zip" else face_sets.load_face_set(name, "detect")
        split_count = 3 if name == "pie.zip" else 10
        errors = measure_matcher_errors(faces, train_count, iter_rngs(seed, split_count))
        print_number_row(f"{name}, {train_count}", *errors, decimals=2)
        if (name, train_count) in main_cases:
            error_ratios.append(errors[-1] / errors[[0, 2]])
    unmodified_ratio, stored_ratio = np.exp(np.log(error_ratios).mean(axis=0))
    print(
        f"\nGeometric mean of the first five: {unmodified_ratio:.2f}, or {stored_ratio:.2f} against stored descriptors"
    )


def measure_blufr_tpir(vectors, y, gallery_indices, probe_indices):
    """Return the TPIR in percent of cosine matching on ``vectors``, at the threshold that gives an FPIR of 1%."""
    recognizer = bf.Recognizer("none", false_accept=None).fit(vectors[gallery_indices], y[gallery_indices])
    results = recognizer.identify(vectors[probe_indices], 1)
    scores = np.array([result.matches[0].score for result in results])
    correct_mask = np.array([result.person for result in results]) == y[probe_indices]
    mated_mask = np.isin(y[probe_indices], y[gallery_indices])
    accepted_mask = scores > np.quantile(scores[~mated_mask], 0.99)
    return 100 * np.mean((correct_mask & accepted_mask)[mated_mask])


def print_blufr_table(face_sets, _seed):
    """Run the BLUFR protocol: each trial learns a projection on its training set, and matches against its gallery."""
    faces = face_sets.load_face_set("lfw")
    protocol = loadmat(face_sets.data_directory / "lfw-blufr.mat", simplify_cells=True)
    row_index_by_name = {Path(file).name: index for index, file in enumerate(faces.column("file"))}
    row_indices = np.array([row_index_by_name[Path(file).name] for file in protocol["imageList"]])
    descriptors = faces.descriptors.compute()[row_indices]
    y = faces.labels[row_indices]
    tpirs = []
    for trial in zip(protocol["trainIndex"], protocol["galIndex"], protocol["probIndex"], strict=True):
        # MATLAB indices start at 1.
        train_indices, gallery_indices, probe_indices = (indices.astype(int) - 1 for indices in trial)
        recognizer = bf.Recognizer(false_accept=None).fit(faces[np.sort(row_indices[train_indices])])
        embeddings = recognizer.transform(descriptors)
        tpirs.append(
            [measure_blufr_tpir(vectors, y, gallery_indices, probe_indices) for vectors in (descriptors, embeddings)]
        )
    print_header("BLUFR, %", "Plain cosine", "bigface")
    lower_bounds = np.mean(tpirs, axis=0) - np.std(tpirs, axis=0, ddof=1)
    print_number_row("Identified at 1% false alarms, mean less deviation", *lower_bounds, decimals=2)


def inject_fault(X, y, fault, rng):
    """Return ``X`` and ``y`` with ``fault``, one of `FAULTS`, and the ``aliases`` for `measure_tpir_and_fpir`."""
    first_label, second_label = rng.choice(np.unique(y), 2, replace=False)
    y = y.astype(object)
    first_label_rows = np.flatnonzero(y == first_label)
    if fault == "1% of labels wrong":
        mislabeled_count = -(-len(y) // 100)
        for row_index in rng.choice(len(y), mislabeled_count, replace=False):
            y[row_index] = rng.choice(y[y != y[row_index]])
    elif fault == "A photo under two names":
        X = np.concatenate([X, X[first_label_rows[:1]]])
        y = np.append(y, second_label)
    elif fault == "A person under two names":
        y[first_label_rows[::2]] = "alias"
    elif fault == "Blank frames":
        X = np.concatenate([X, np.zeros_like(X[:2])])
        y = np.append(y, [first_label, second_label])
    return X, y.astype(str), {"alias": first_label}


def iter_array_datasets(face_sets):
    """Yield the name, X, y, training images per identity and enrolled identity count of each in-memory dataset."""
    orl = face_sets.load_face_set("orl")
    yield "ORL", orl.images.compute(), orl.labels, 6, 25
    pie = face_sets.load_face_set("pie.zip")
    yield "PIE", pie.images.compute(), pie.labels, 10, 45
    lfw = face_sets.load_lfw_subset()
    yield "LFW descriptors", lfw.descriptors.compute(), lfw.labels, 5, 100


def print_faults_table(face_sets, seed):
    """Print TPIR and FPIR after training with each of `FAULTS`."""
    headings = []
    rates_by_fault = {fault: [] for fault in FAULTS}
    for name, X, y, train_count, identity_count in iter_array_datasets(face_sets):
        headings += [f"{name}: named", f"{name}: admitted"]
        for fault in FAULTS:
            rates = []
            for rng in iter_rngs(seed, 5):
                train_mask, identity_ranks = draw_split(y, train_count, rng)
                mated_mask = identity_ranks < identity_count
                gallery_mask = mated_mask & train_mask
                probe_mask = mated_mask & ~train_mask
                faulty_X, faulty_y, aliases = inject_fault(X[gallery_mask], y[gallery_mask], fault, rng)
                recognizer = bf.Recognizer().fit(faulty_X, faulty_y)
                rates.append(measure_tpir_and_fpir(recognizer, X[probe_mask], y[probe_mask], X[~mated_mask], aliases))
            rates_by_fault[fault].extend(np.mean(rates, axis=0))
    print_header("At 1%", *headings)
    for fault, rates in rates_by_fault.items():
        print_number_row(fault, *rates)


def print_enrollment_table(face_sets, seed):
    """Compare training on 12 identities and enrolling the rest one at a time with training on all of them."""
    print_header("12 people trained", "Enrolled: named", "admitted", "Retrained: named", "admitted")
    for name, X, y, train_count, identity_count in iter_array_datasets(face_sets):
        rates = []
        for rng in iter_rngs(seed, 3):
            train_mask, identity_ranks = draw_split(y, train_count, rng)
            initial_mask = train_mask & (identity_ranks < 12)
            incremental_recognizer = bf.Recognizer().fit(X[initial_mask], y[initial_mask])
            for identity_rank in range(12, identity_count):
                enroll_mask = train_mask & (identity_ranks == identity_rank)
                incremental_recognizer.enroll(X[enroll_mask], y[enroll_mask])
            mated_mask = identity_ranks < identity_count
            gallery_mask = mated_mask & train_mask
            probe_mask = mated_mask & ~train_mask
            retrained_recognizer = bf.Recognizer().fit(X[gallery_mask], y[gallery_mask])
            rates.append(
                [
                    measure_tpir_and_fpir(recognizer, X[probe_mask], y[probe_mask], X[~mated_mask])
                    for recognizer in (incremental_recognizer, retrained_recognizer)
                ]
            )
        print_number_row(f"{name}, {identity_count - 12} enrolled one by one", *np.mean(rates, axis=0).ravel())


def print_rate_summary(row_name, rates):
    """Print the mean TPIR, the mean FPIR and the maximum FPIR of ``rates``, which has shape (n_splits, 2)."""
    _, max_fpir = np.max(rates, axis=0)
    print_number_row(row_name, *np.mean(rates, axis=0), max_fpir)


def print_small_gallery_table(face_sets, seed):
    """Print TPIR and FPIR for galleries of 1 to 50 identities."""
    print_header("At 1%", "Named", "Admitted", "Most admitted in one choice")
    cases = [
        ("LFW", face_sets.load_lfw_subset(), 5, (1, 2, 5, 50)),
        ("PIE, detected", face_sets.load_face_set("pie.zip", "detect"), 10, (1, 2, 5)),
        ("ORL crops", face_sets.load_face_set("orl"), 5, (2, 3, 5, 7, 9)),
    ]
    for name, faces, train_count, identity_counts in cases:
        for identity_count in identity_counts:
            rates = []
            for rng in iter_rngs(seed, 20):
                train_mask, identity_ranks = draw_split(faces.labels, train_count, rng)
                mated_mask = identity_ranks < identity_count
                mated_probes = faces[mated_mask & ~train_mask]
                # A large dataset contributes only train_count non-mated probes per identity.
                non_mated_probes = faces[~mated_mask if len(faces) < 2000 else ~mated_mask & train_mask]
                recognizer = bf.Recognizer().fit(faces[mated_mask & train_mask])
                rates.append(measure_tpir_and_fpir(recognizer, mated_probes, mated_probes.labels, non_mated_probes))
            print_rate_summary(f"{name}, {identity_count}", rates)


def print_large_gallery_table(face_sets, seed):
    """Print TPIR and FPIR for 1,000 LFW identities with two or more images: half of them, at most five, train."""
    faces = face_sets.load_face_set("lfw")
    labels = EncodedLabels.from_values(faces.labels)
    class_sizes = labels.count_rows_per_class()[labels.indices]
    eligible_labels = np.unique(labels.indices[class_sizes > 1])
    all_image_rates = []
    single_image_rates = []
    for rng in iter_rngs(seed, 5):
        mated_mask = np.isin(labels.indices, rng.choice(eligible_labels, 1000, replace=False))
        train_mask = labels.rank_within_class(rng.permutation(len(labels))) < np.minimum(class_sizes // 2, 5)
        single_image_mask = labels.rank_within_class(rng.permutation(len(labels))) == 0
        probes = faces[mated_mask & ~train_mask]
        recognizer = bf.Recognizer().fit(faces[mated_mask & train_mask])
        all_image_rates.append(measure_tpir_and_fpir(recognizer, probes, probes.labels, faces[~mated_mask]))
        single_image_rates.append(
            measure_tpir_and_fpir(recognizer, probes, probes.labels, faces[~mated_mask & single_image_mask])
        )
    print_header("At 1%", "Named", "Admitted", "Most admitted in one choice")
    print_rate_summary("LFW, 1,000: every photo of each stranger", all_image_rates)
    print_rate_summary("LFW, 1,000: one photo of each", single_image_rates)


def _is_frontally_lit(file_name):
    """Return whether the light's azimuth and elevation, which end ``file_name``, are both within 12 degrees."""
    azimuth = int(file_name[-12:-8])
    elevation = int(file_name[-7:-4])
    return max(abs(azimuth), abs(elevation)) <= 12


def print_illumination_table(face_sets, _seed):
    """Print the accuracy on obliquely lit faces after training only on frontally lit ones."""
    faces = face_sets.load_face_set("hard-light.zip")
    frontal_mask = np.array([_is_frontally_lit(file_name) for file_name in faces.column("file")])
    print_header("Trained on frontal light, %", "Accuracy")
    for name, recognizer in {"Default": bf.Recognizer(), "SRDA on gradients": bf.Recognizer("srda")}.items():
        print_number_row(name, 100 * recognizer.fit(faces[frontal_mask]).score(faces[~frontal_mask]))


TABLE_PRINTERS = {
    "gain": print_gain_table,
    "faults": print_faults_table,
    "enrolling": print_enrollment_table,
    "few": print_small_gallery_table,
    "hard_light": print_illumination_table,
    "blufr": print_blufr_table,
    "thousand": print_large_gallery_table,
}
FULL_LFW_TABLES = ("blufr", "thousand")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", help=", ".join(TABLE_PRINTERS))
    parser.add_argument("--lfw", type=Path, help="The directory of the full LFW dataset, for blufr and thousand.")
    parser.add_argument("--stores", type=Path, help="Keep the face sets in this directory, for reuse by later runs.")
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_intermixed_args()
    default_tables = [name for name in TABLE_PRINTERS if arguments.lfw or name not in FULL_LFW_TABLES]
    with tempfile.TemporaryDirectory() as temporary_directory:
        face_sets = FaceSetCache(arguments.data, arguments.lfw, arguments.stores or Path(temporary_directory))
        for table_name in arguments.tables or default_tables:
            print()
            TABLE_PRINTERS[table_name](face_sets, arguments.seed)


if __name__ == "__main__":
    main()
