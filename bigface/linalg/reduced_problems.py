"""Reduced problems: the interface between a solver, which reads the data, and a method, which does not.

A method requests a ridge solution, principal components or the range of Sb from a problem, and computes coefficients.
The problem converts them to a projection. Coefficients weight features in a primal problem and samples in a dual
problem, and a method need not distinguish the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigface.linalg.blocks import Array
from bigface.linalg.projection import Projection
from bigface.linalg.rank import compute_eigenpairs, compute_range_eigenpairs, solve_regularized

ProjectionFactory = Callable[[Array], Projection]
"""Builds a projection from coefficients that have one column for each output dimension."""


class RidgeSolution(NamedTuple):
    """The ridge regression of the responses Y on the centered rows X."""

    coefficients: Array
    """The coefficients of W = (St + alpha I)^-1 X'Y."""
    explained: Array
    """Y'XW, the covariance of the responses that the regression explains."""


class PrincipalComponents(NamedTuple):
    """The k leading eigenpairs of St, and Sb in their basis."""

    axes: Array
    """The coefficients of the eigenvectors, in k columns."""
    variances: Array
    """The eigenvalues in descending order, of shape (k,)."""
    between_factor: Array
    """A matrix F of k columns, such that F'F is Sb in the basis of the eigenvectors."""

    def take_leading(self, count: int) -> "PrincipalComponents":
        """Return the first ``count`` components."""
        return PrincipalComponents(self.axes[:, :count], self.variances[:count], self.between_factor[:, :count])


class WithinSpectrum(NamedTuple):
    """A basis of the range of Sb in which Sb is the identity and Sw is diagonal."""

    axes: Array
    """The coefficients of the basis vectors, in columns."""
    values: Array
    """The diagonal of Sw."""


@dataclass
class ReducedProblem:
    """The size of the training data, and the conversion from coefficients to a projection."""

    row_count: int
    class_count: int
    feature_count: int
    build_projection: ProjectionFactory


@dataclass
class RidgeProblem(ReducedProblem, ABC):
    """A problem that supports ridge regression of the class responses."""

    trace: float
    """The trace of St."""

    @abstractmethod
    def solve_ridge(self, alpha: float, whiten: bool) -> RidgeSolution:
        """Solve with the penalty ``alpha``. With ``whiten``, an iterative solver also makes I - Y'XW accurate."""


@dataclass
class CentroidProblem(ReducedProblem):
    """The input of direct LDA, computed without a matrix of shape (d, d) or (n, n)."""

    spectrum: WithinSpectrum

    def compute_within_spectrum(self) -> WithinSpectrum:
        return self.spectrum


@dataclass
class DenseProblem(RidgeProblem):
    """A problem that holds a complete Gram matrix of the centered rows X.

    If ``is_dual`` is false, ``gram`` is St = X'X and ``right_hand_side`` is X'Y. Otherwise they are XX' and the
    responses Y.
    """

    gram: Array
    right_hand_side: Array
    is_dual: bool

    def solve_ridge(self, alpha: float, whiten: bool) -> RidgeSolution:
        coefficients = solve_regularized(self.gram, alpha, self.right_hand_side)
        return RidgeSolution(coefficients, self._apply_inner_product(self.right_hand_side).T @ coefficients)

    def compute_principal_components(self, max_count: int | None = None) -> PrincipalComponents:
        """Return the principal components. ``max_count`` is the number needed, and more may be returned."""
        variances, eigenvectors = compute_range_eigenpairs(self.gram, max_count=max_count)
        between_factor = self.right_hand_side.T @ eigenvectors
        if not self.is_dual:
            return PrincipalComponents(eigenvectors, variances, between_factor)
        singular_values = np.sqrt(variances)
        return PrincipalComponents(eigenvectors / singular_values, variances, between_factor * singular_values)

    def compute_within_spectrum(self) -> WithinSpectrum:
        """Diagonalize Sb and Sw simultaneously on the range of Sb."""
        eigenvalues, eigenvectors = compute_range_eigenpairs(
            self._apply_inner_product(self.right_hand_side).T @ self.right_hand_side
        )
        basis = self.right_hand_side @ (eigenvectors / eigenvalues)
        mapped_basis = self.gram @ basis
        total_variances, rotation = compute_eigenpairs((mapped_basis if self.is_dual else basis).T @ mapped_basis)
        return WithinSpectrum(basis @ rotation, total_variances - 1)

    def _apply_inner_product(self, coefficients: Array) -> Array:
        """Return G @ ``coefficients``, where a'Gb is the dot product of the directions with coefficients a and b."""
        return self.gram @ coefficients if self.is_dual else coefficients


@dataclass
class NeighborhoodProblem(ReducedProblem):
    """A dense problem, and a further pass over the samples in the coordinates that a method selects from it."""

    dense_problem: DenseProblem | None
    residual_scatter: Callable[[Projection, int, float], Array]
    """Computes the reconstruction residual scatter Sm from a projection, the neighbor count and the local ridge."""

    def release_dense_problem(self) -> DenseProblem:
        """Return the dense problem and drop the reference to it, so that it is freed when the caller releases it."""
        dense_problem = self.dense_problem
        assert dense_problem
        self.dense_problem = None
        return dense_problem


def build_primal_problem(
    total_scatter: Array, between_factor: Array, row_count: int, class_count: int, build_projection: ProjectionFactory
) -> DenseProblem:
    """Return the primal problem for St, of shape (d, d), and a ``between_factor`` F with F'F = Sb."""
    feature_count = len(total_scatter)
    trace = float(np.trace(total_scatter))
    return DenseProblem(
        row_count, class_count, feature_count, build_projection, trace, total_scatter, between_factor.T, is_dual=False
    )


def build_dual_problem(
    gram: Array, responses: Array, feature_count: int, build_projection: ProjectionFactory
) -> DenseProblem:
    """Return the dual problem for ``responses`` of shape (n, c - 1).

    ``gram``, of shape (n, n), holds the dot products of the samples about any origin. It is centered in place.
    """
    column_means = gram.mean(axis=0)
    gram -= column_means
    gram -= (column_means - column_means.mean())[:, None]
    class_count = responses.shape[1] + 1
    trace = float(np.trace(gram))
    return DenseProblem(len(gram), class_count, feature_count, build_projection, trace, gram, responses, is_dual=True)
