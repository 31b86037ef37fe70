"""The same methods in other libraries, each in its fastest configuration: float32, uncompressed chunks, all cores.

Each ``fit_`` function takes a zarr array ``X`` and integer labels ``y``. It returns a function that transforms rows,
or None if the model has no transform.
"""

import numpy as np


def load_float32(X):
    return X[:].astype(np.float32, copy=False)


def fit_dask_srda(X, y, alpha):
    """Fit SRDA as a straightforward Dask script would: compute X'X and X'Y in float32, then solve."""
    import dask
    import dask.array as da
    from scipy import linalg
    from threadpoolctl import threadpool_limits

    matrix = da.from_zarr(X).astype(np.float32)
    class_sizes = np.bincount(y)
    indicators = da.from_array(y, chunks=matrix.chunks[:1])[:, None] == np.arange(len(class_sizes))
    with threadpool_limits(1):
        gram, class_sums = dask.compute(matrix.T @ matrix, matrix.T @ indicators.astype(np.float32))
    mean = class_sums.sum(axis=1, dtype=float) / len(y)
    scatter = gram - len(y) * np.outer(mean, mean) + alpha * np.eye(len(mean))
    right_hand_side = (class_sums - np.outer(mean, class_sizes)) / np.sqrt(class_sizes)
    weights = linalg.solve(scatter, right_hand_side, assume_a="sym")
    return lambda block: (block - mean) @ weights


def fit_ridge_classifier(X, y, alpha):
    from sklearn.linear_model import RidgeClassifier

    return RidgeClassifier(alpha, solver="cholesky", copy_X=False).fit(load_float32(X), y).decision_function


def fit_lda(X, y, solver, shrinkage=None):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    model = LinearDiscriminantAnalysis(solver=solver, shrinkage=shrinkage).fit(load_float32(X), y)
    return None if solver == "lsqr" else model.transform


def fit_pca(X, _y, component_count, solver):
    from sklearn.decomposition import PCA

    return PCA(component_count, svd_solver=solver, copy=False).fit(load_float32(X)).transform


def fit_pca_then_lda(X, y, component_count, solver):
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(PCA(component_count, svd_solver=solver), LinearDiscriminantAnalysis(solver="eigen"))
    return pipeline.fit(load_float32(X), y).transform


def fit_dask_ml_pca(X, _y, component_count):
    import dask.array as da
    from dask_ml.decomposition import PCA

    model = PCA(component_count, svd_solver="randomized").fit(da.from_zarr(X).astype(np.float32))
    return lambda block: (block - model.mean_) @ model.components_.T


def fit_opencv_pca(X, _y, component_count):
    import cv2

    mean, components = cv2.PCACompute(load_float32(X), None, maxComponents=component_count)
    return lambda block: (block - mean) @ components.T


def fit_opencv_fisherfaces(X, y):
    import cv2

    model = cv2.face.FisherFaceRecognizer.create()
    model.train(list(X[:, :][:, None]), y.astype(np.int32))
    return lambda block: (block - model.getMean()) @ model.getEigenVectors()


def _estimate_gamma(matrix):
    """Return the RBF kernel's gamma, from the total variance of the first 2,048 rows."""
    return 1 / (8 * float(matrix[:2048].var(axis=0).sum()))


def fit_kernel_pca(X, _y, component_count):
    from sklearn.decomposition import KernelPCA

    matrix = load_float32(X)
    return KernelPCA(component_count, kernel="rbf", gamma=_estimate_gamma(matrix), copy_X=False).fit(matrix).transform


def fit_nystroem_then_pca(X, _y, component_count, landmark_count):
    from sklearn.decomposition import PCA
    from sklearn.kernel_approximation import Nystroem

    matrix = load_float32(X)
    feature_map = Nystroem(gamma=_estimate_gamma(matrix), n_components=landmark_count, random_state=0)
    model = PCA(component_count, svd_solver="covariance_eigh", copy=False).fit(feature_map.fit_transform(matrix))
    return lambda block: model.transform(feature_map.transform(block.astype(np.float32)))


def fit_dask_tsqr_dlda(X, y, eta=1e-3):
    """Fit DLDA/QR with regularization ``eta``, using dask.array.linalg.tsqr for both QR factorizations."""
    import dask.array as da
    from threadpoolctl import threadpool_limits

    matrix = da.from_zarr(X).astype(np.float32)
    class_sizes = np.bincount(y)
    class_count = len(class_sizes)
    label_indices = da.from_array(y, chunks=matrix.chunks[:1])
    with threadpool_limits(1):
        indicators = (label_indices[:, None] == np.arange(class_count)).astype(np.float32)
        class_means = (indicators.T @ matrix).compute() / class_sizes[:, None]
        mean = class_sizes @ class_means / len(y)
        between_factor = (np.sqrt(class_sizes)[:, None] * (class_means - mean)).T
        q, r = da.compute(*da.linalg.tsqr(da.from_array(between_factor, chunks=(max(4096, 2 * class_count), -1))))
        left_vectors, singular_values, _ = np.linalg.svd(r)
        basis = q @ (left_vectors / singular_values)[:, :-1]
        projected_means = class_means @ basis
        residuals = da.map_blocks(
            lambda block, block_labels: block @ basis - projected_means[block_labels[:, 0]],
            da.from_zarr(X),
            label_indices[:, None],
            dtype=float,
            chunks=(matrix.chunks[0], basis.shape[1]),
        )
        within_factor = da.linalg.tsqr(residuals.rechunk((max(2048, 2 * class_count), -1)))[1].compute()
    _, singular_values, right_vectors = np.linalg.svd(within_factor)
    weights = basis @ right_vectors.T / np.sqrt(eta + singular_values**2)
    return lambda block: (block - mean) @ weights


def solve_scipy_lsqr(X, y, alpha, response_count, tolerance):
    """Solve for the first ``response_count`` responses of SRDA, one at a time, and return weights and pass count.

    ``X`` is in memory, dense or sparse, and is centered implicitly. The weights have shape
    (n_features, response_count).
    """
    from scipy.sparse.linalg import LinearOperator, lsqr

    mean = np.asarray(X.mean(axis=0)).ravel()

    def multiply_centered(vector):
        return X @ vector.astype(X.dtype) - mean @ vector

    def multiply_centered_transpose(vector):
        return X.T @ vector.astype(X.dtype) - mean * vector.sum()

    operator = LinearOperator(X.shape, multiply_centered, multiply_centered_transpose)
    weight_columns = []
    pass_count = 0
    for label in range(response_count):
        response = (y == label) - np.mean(y == label)
        weights, _, iteration_count, *_ = lsqr(operator, response, np.sqrt(alpha), tolerance, tolerance)
        weight_columns.append(weights)
        pass_count += 2 * iteration_count
    return np.column_stack(weight_columns), pass_count
