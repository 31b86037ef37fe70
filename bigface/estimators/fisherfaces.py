"""Fisherfaces: PCA to make Sw invertible, followed by LDA."""

from bigface.estimators.discriminant_vectors import solve_discriminant_vectors
from bigface.estimators.incremental import IncrementalSubspaceTransformer
from bigface.estimators.pca import select_principal_components
from bigface.execution.budget import Memory
from bigface.linalg.projection import Projection
from bigface.linalg.reduced_problems import DenseProblem


class Fisherfaces(IncrementalSubspaceTransformer):
    """PCA followed by LDA, with vectors of unit length (Belhumeur, Hespanha and Kriegman, 1997).

    Parameters
    ----------
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    n_pca : int, float, "auto", "classic" or None
        The principal components to keep: a count, a fraction of the variance, or None for all. ``"classic"`` is
        the paper's n - c, which overfits. ``"auto"`` is a third of that, and at least c - 1.
    solver : {"auto", "normal", "dual"}
        ``"normal"`` computes a d x d matrix, and ``"dual"`` an n x n one. ``"auto"`` selects the fastest that fits.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.Fisherfaces().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_pca: int | float | str | None = "auto",
        solver: str = "auto",
        memory: Memory = None,
    ) -> None:
        self.n_components = n_components
        self.n_pca = n_pca
        self.solver = solver
        self.memory = memory

    def _compute_projection(self, problem: DenseProblem) -> Projection:
        vector_count = min(self.n_components or problem.class_count, problem.class_count - 1)
        components = select_principal_components(problem, self.n_pca)
        coefficients = solve_discriminant_vectors(components, "fisher", "uncorrelated", vector_count)
        del components
        return problem.build_projection(coefficients)
