"""Kernel methods. Each is a linear method applied after a kernel feature map."""

from typing import Any

from bigface.estimators.base import BaseSubspaceTransformer
from bigface.estimators.dlda import DirectLDAMixin
from bigface.estimators.pca import PCAMixin
from bigface.estimators.solvers.kernel_features import KernelSolver, RandomState
from bigface.estimators.solvers.solver import Solver
from bigface.estimators.srda import RidgeMixin
from bigface.execution.budget import Memory
from bigface.execution.labeled_matrix import LabeledMatrix

_DEFAULT_LANDMARK_COUNTS = (2048, 1024, 512, 256)


class KernelSubspaceTransformer(BaseSubspaceTransformer):
    """Base class of the methods in the feature space of a kernel.

    If n is at most ``n_landmarks``, the fit is exact and takes one pass. Otherwise random landmarks give the Nystrom
    approximation, in two passes and with memory that is independent of n. The fitted model contains its landmarks,
    which are training samples.
    """

    budget_remedy = "use fewer landmarks (n_landmarks), or use SRDA or DLDAQR"

    def _set_kernel_parameters(
        self,
        kernel: str,
        gamma: float | None,
        degree: int,
        coef0: float,
        n_landmarks: int | None,
        random_state: RandomState,
        memory: Memory,
    ) -> None:
        """Store the shared parameters. Each subclass lists them, because scikit-learn reads its signature."""
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.n_landmarks = n_landmarks
        self.random_state = random_state
        self.memory = memory

    def _list_solvers(self, problem: LabeledMatrix) -> list[Solver]:
        landmark_counts = [self.n_landmarks] if self.n_landmarks else _DEFAULT_LANDMARK_COUNTS
        return [
            KernelSolver(
                problem,
                complexity=self.complexity,
                landmark_count=landmark_count,
                kernel_name=self.kernel,
                gamma=self.gamma,
                degree=self.degree,
                coef0=self.coef0,
                random_state=self.random_state,
            )
            for landmark_count in landmark_counts
        ]

    @property
    def landmarks_(self) -> Any:
        """The training samples that the model contains, flattened to shape (n_landmarks, d)."""
        assert self.projection_.kernel
        return self.projection_.kernel.landmarks

    @property
    def gamma_(self) -> float:
        """The value of ``gamma`` that the fit used."""
        assert self.projection_.kernel
        return self.projection_.kernel.gamma


class KPCA(PCAMixin, KernelSubspaceTransformer):
    """Kernel PCA (Scholkopf, Smola and Muller, 1998): `Eigenfaces` in the feature space of a kernel.

    Parameters
    ----------
    n_components : int, float or None
        The number of components, the fraction of the variance to keep (between 0 and 1), or None for all.
    kernel : {"gaussian", "polynomial", "linear", "cosine"}
        ``exp(-gamma |x - z|^2)``, ``(gamma x'z + coef0)^degree``, ``x'z``, or the cosine of x and z.
    gamma : float, optional
        By default 0.25 over the landmarks' mean squared distance (Gaussian), or 1 over their mean squared norm.
    degree : int
        The degree of the polynomial kernel.
    coef0 : float
        The constant term of the polynomial kernel.
    n_landmarks : int, optional
        The number of training samples that the model stores. If n is larger, the fit is a Nystrom approximation.
        By default 2,048, halved down to 256 as the memory budget requires.
    random_state : int, RandomState, Generator or None
        Selects the landmarks. A saved model stores a seed instead of a RandomState or a Generator.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.KPCA(10).fit(X, y).transform(X).shape
    (200, 10)
    """

    def __init__(
        self,
        n_components: int | float | None = 0.95,
        *,
        kernel: str = "gaussian",
        gamma: float | None = None,
        degree: int = 2,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: RandomState = 0,
        memory: Memory = None,
    ) -> None:
        self._set_kernel_parameters(kernel, gamma, degree, coef0, n_landmarks, random_state, memory)
        self.n_components = n_components


class KernelSRDA(RidgeMixin, KernelSubspaceTransformer):
    """`SRDA` in the feature space of a kernel. It is the cheapest of the kernel methods to solve.

    Parameters
    ----------
    alpha : float or "auto"
        The ridge penalty, in the units of the data as in scikit-learn's ``Ridge``. ``"auto"`` is 0.1 tr(St) / d.
    whiten : bool or float
        Also whiten the regularized within-class scatter of the output. False is the published method, and a number
        between 0 and 1 whitens partially.
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    kernel : {"gaussian", "polynomial", "linear", "cosine"}
        ``exp(-gamma |x - z|^2)``, ``(gamma x'z + coef0)^degree``, ``x'z``, or the cosine of x and z.
    gamma : float, optional
        By default 0.25 over the landmarks' mean squared distance (Gaussian), or 1 over their mean squared norm.
    degree : int
        The degree of the polynomial kernel.
    coef0 : float
        The constant term of the polynomial kernel.
    n_landmarks : int, optional
        The number of training samples that the model stores. If n is larger, the fit is a Nystrom approximation.
        By default 2,048, halved down to 256 as the memory budget requires.
    random_state : int, RandomState, Generator or None
        Selects the landmarks. A saved model stores a seed instead of a RandomState or a Generator.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.KernelSRDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        whiten: bool | float = False,
        n_components: int | None = None,
        kernel: str = "gaussian",
        gamma: float | None = None,
        degree: int = 2,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: RandomState = 0,
        memory: Memory = None,
    ) -> None:
        self._set_kernel_parameters(kernel, gamma, degree, coef0, n_landmarks, random_state, memory)
        self.alpha = alpha
        self.whiten = whiten
        self.n_components = n_components


class KDA(RidgeMixin, KernelSubspaceTransformer):
    """Kernel discriminant analysis: `RDA` in the feature space of a kernel.

    Parameters
    ----------
    alpha : float or "auto"
        The ridge penalty, in the units of the data as in scikit-learn's ``Ridge``. ``"auto"`` is 0.1 tr(St) / d.
    n_components : int, optional
        The maximum number of output columns. By default c - 1.
    kernel : {"gaussian", "polynomial", "linear", "cosine"}
        ``exp(-gamma |x - z|^2)``, ``(gamma x'z + coef0)^degree``, ``x'z``, or the cosine of x and z.
    gamma : float, optional
        By default 0.25 over the landmarks' mean squared distance (Gaussian), or 1 over their mean squared norm.
    degree : int
        The degree of the polynomial kernel.
    coef0 : float
        The constant term of the polynomial kernel.
    n_landmarks : int, optional
        The number of training samples that the model stores. If n is larger, the fit is a Nystrom approximation.
        By default 2,048, halved down to 256 as the memory budget requires.
    random_state : int, RandomState, Generator or None
        Selects the landmarks. A saved model stores a seed instead of a RandomState or a Generator.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.KDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    whiten = True

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        n_components: int | None = None,
        kernel: str = "gaussian",
        gamma: float | None = None,
        degree: int = 2,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: RandomState = 0,
        memory: Memory = None,
    ) -> None:
        self._set_kernel_parameters(kernel, gamma, degree, coef0, n_landmarks, random_state, memory)
        self.alpha = alpha
        self.n_components = n_components


class KDDA(DirectLDAMixin, KernelSubspaceTransformer):
    """Kernel direct discriminant analysis (Lu and others, 2003): `DLDA` in the feature space of a kernel.

    Maximizes ``|W'SbW| / |W'(eta Sb + Sw)W|``.

    Parameters
    ----------
    eta : float
        The regularization. 0 is Yu and Yang's method, and 1 scales by St. The small default tolerates a singular Sw.
    n_components : int, optional
        The maximum number of output columns. Those with the smallest within-class scatter are kept.
    kernel : {"gaussian", "polynomial", "linear", "cosine"}
        ``exp(-gamma |x - z|^2)``, ``(gamma x'z + coef0)^degree``, ``x'z``, or the cosine of x and z.
    gamma : float, optional
        By default 0.25 over the landmarks' mean squared distance (Gaussian), or 1 over their mean squared norm.
    degree : int
        The degree of the polynomial kernel.
    coef0 : float
        The constant term of the polynomial kernel.
    n_landmarks : int, optional
        The number of training samples that the model stores. If n is larger, the fit is a Nystrom approximation.
        By default 2,048, halved down to 256 as the memory budget requires.
    random_state : int, RandomState, Generator or None
        Selects the landmarks. A saved model stores a seed instead of a RandomState or a Generator.
    memory : str or int, optional
        The memory budget of each process, such as ``"1GB"``. By default half of its available memory.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=20, each=10)
    >>> bf.KDDA().fit(X, y).transform(X).shape
    (200, 19)
    """

    def __init__(
        self,
        eta: float = 1e-3,
        *,
        n_components: int | None = None,
        kernel: str = "gaussian",
        gamma: float | None = None,
        degree: int = 2,
        coef0: float = 1.0,
        n_landmarks: int | None = None,
        random_state: RandomState = 0,
        memory: Memory = None,
    ) -> None:
        self._set_kernel_parameters(kernel, gamma, degree, coef0, n_landmarks, random_state, memory)
        self.eta = eta
        self.n_components = n_components
