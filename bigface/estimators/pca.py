"""Principal component analysis: `Eigenfaces`, and the PCA step with which other methods begin."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.parameters import COMMON_RULES, FRACTION, ParameterRule, combine_rules
from bigface.execution.budget import Memory
from bigface.execution.executor import Executor, to_dask
from bigface.execution.labeled_matrix import LabeledMatrix
from bigface.execution.lazy_matrix import as_lazy_matrix, is_lazy, require_shape
from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem, PrincipalComponents


def select_principal_components(problem: DenseProblem, n_pca: int | float | str | None) -> PrincipalComponents:
    """Return the leading principal components of ``problem``. `Fisherfaces` documents the values of ``n_pca``."""
    classic_count = problem.row_count - problem.class_count
    preset_counts = {
        # With all n - c components Sw is barely invertible, and the fit is mostly noise.
        "auto": max(problem.class_count - 1, classic_count // 3),
        "classic": max(1, classic_count),
    }
    requested = preset_counts[n_pca] if isinstance(n_pca, str) else n_pca
    max_count = int(requested) if isinstance(requested, int | np.integer) else None
    components = problem.compute_principal_components(max_count)
    return components.take_leading(_resolve_component_count(components.variances, requested))


def _resolve_component_count(variances: Array, requested: int | float | None) -> int:
    """Return how many ``variances`` to keep. ``requested`` is a count, a fraction of their sum, or None for all."""
    if requested is None:
        return len(variances)
    if isinstance(requested, int | np.integer):
        return min(int(requested), len(variances))
    last_index = int(np.searchsorted(np.cumsum(variances), requested * variances.sum()))
    return min(last_index + 1, len(variances))


def _reconstruct_samples(projection: Projection, scores: Array) -> Array:
    """Map (m, k) principal component ``scores`` back to (m, d) samples."""
    return np.asarray(scores @ projection.weights.T) + projection.mean


class PCAMixin:
    """The projection of PCA, for linear and kernel feature spaces."""

    supervised: ClassVar[bool] = False
    parameter_rules: ClassVar[dict[str, ParameterRule]] = {
        "n_components": combine_rules(COMMON_RULES["n_components"], FRACTION)
    }
    n_components: Any

    def get_max_components(self, problem: LabeledMatrix) -> int:
        """Return an upper bound on the number of principal components.

        Parameters
        ----------
        problem : LabeledMatrix
            The n x d training matrix.

        Returns
        -------
        int
            ``n_components`` if that is an integer, and otherwise n.
        """
        return int(self.n_components) if isinstance(self.n_components, int | np.integer) else len(problem.matrix)

    def _compute_projection(self, problem: DenseProblem) -> Projection:
        components = select_principal_components(problem, self.n_components)
        self.explained_variance_ = components.variances / (problem.row_count - 1)
        self.explained_variance_ratio_ = components.variances / problem.trace
        return problem.build_projection(components.axes)


class Eigenfaces(PCAMixin, IncrementalSubspaceTransformer):
    """Principal component analysis (Turk and Pentland, 1991): the leading eigenvectors of St. Labels are ignored.

    Parameters
    ----------
    n_components : int, float or None
        The number of components, the fraction of the variance to keep (between 0 and 1), or None for all.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Attributes
    ----------
    explained_variance_ : ndarray of shape (n_components_,)
        The variance along each component.
    explained_variance_ratio_ : ndarray of shape (n_components_,)
        The same, as a fraction of the total variance.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> pca = bf.Eigenfaces(5).fit(X)
    >>> pca.inverse_transform(pca.transform(X)).shape
    (200, 32, 32)
    """

    def __init__(self, n_components: int | float | None = 0.9, *, solver: str = "auto", memory: Memory = None) -> None:
        self.n_components = n_components
        self.solver = solver
        self.memory = memory

    def inverse_transform(self, X: Any) -> Any:
        """Reconstruct samples from their principal component scores.

        Parameters
        ----------
        X : NumPy, zarr or Dask array of shape (n, n_components_)
            The output of `transform`.

        Returns
        -------
        ndarray or Dask array of shape (n, ...)
            The reconstructions, with the shape of the training samples. The result is lazy if ``X`` is.
        """
        check_is_fitted(self)
        scores = as_lazy_matrix(X)
        require_shape(scores.shape, (self.n_components_,), "inverse_transform")
        reconstruct_block = partial(_reconstruct_samples, self.projection_)
        matrix = scores.map_blocks(reconstruct_block, self.n_features_in_, float, self.projection_.nbytes)
        if is_lazy(X):
            flat_samples = to_dask(matrix)
        else:
            flat_samples = Executor.from_memory_limit(self.memory).load_array(matrix, "Reconstructing")
        return flat_samples.reshape(-1, *self.sample_shape_)
