from .auditing.audit import Audit, audit
from .dataset.faceset import FaceSet
from .dataset.synthetic import synthetic_faces
from .errors import BigfaceError, BudgetError, ClusterError, DamagedStoreError, InputError, StoreError
from .estimators.discriminant_vectors import DiscriminantVectors
from .estimators.dlda import DLDA, DLDAQR
from .estimators.fisherfaces import Fisherfaces
from .estimators.kernel import KDA, KDDA, KPCA, KernelSRDA
from .estimators.neighborhood import KONPDE, NPDE, NPE
from .estimators.pca import Eigenfaces
from .estimators.srda import RDA, SRDA
from .estimators.ulda import GSVDLDA, ULDA
from .estimators.whitening import Whitening
from .evaluation.evaluate import compare, evaluate
from .evaluation.pairs import PairsEvaluation, evaluate_pairs
from .ingestion.pipeline import ingest
from .jobs.erasure import erase
from .jobs.job_plan import plan_job
from .jobs.registry import restore_version
from .jobs.runner import run_job
from .recognition.exporting import write_embeddings
from .recognition.file_inputs import enroll_files, identify_files, verify_files
from .recognition.persistence.inspection import check, describe_store
from .recognition.recognizer import Recognizer
from .recognition.saving import load, save
from .recognition.store_editing import compact_store, remove_faces, rename_person
from .recognition.store_training import train_model
from .version import __version__

__all__ = [
    "DLDA",
    "DLDAQR",
    "GSVDLDA",
    "KDA",
    "KDDA",
    "KONPDE",
    "KPCA",
    "NPDE",
    "NPE",
    "RDA",
    "SRDA",
    "ULDA",
    "Audit",
    "BigfaceError",
    "BudgetError",
    "ClusterError",
    "DamagedStoreError",
    "DiscriminantVectors",
    "Eigenfaces",
    "FaceSet",
    "Fisherfaces",
    "InputError",
    "KernelSRDA",
    "PairsEvaluation",
    "Recognizer",
    "StoreError",
    "Whitening",
    "__version__",
    "audit",
    "check",
    "compact_store",
    "compare",
    "describe_store",
    "enroll_files",
    "erase",
    "evaluate",
    "evaluate_pairs",
    "identify_files",
    "ingest",
    "load",
    "plan_job",
    "remove_faces",
    "rename_person",
    "restore_version",
    "run_job",
    "save",
    "synthetic_faces",
    "train_model",
    "verify_files",
    "write_embeddings",
]
