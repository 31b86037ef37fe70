"""The entry point of `Recognizer.fit` and ``bigface train``: plan, screen the images for quality, and execute."""

from dataclasses import replace

from bigface.execution.executor import Executor
from bigface.execution.labels import EncodedLabels
from bigface.recognition.feature_dataset import FeatureDataset
from bigface.recognition.model import Model
from bigface.recognition.options import RecognizerOptions
from bigface.recognition.quality.screening import QualityReport, screen_training_set
from bigface.recognition.training.plan import plan_training
from bigface.recognition.training.trainer import execute_plan


def train_screened(
    options: RecognizerOptions,
    samples: FeatureDataset,
    labels: EncodedLabels,
    executor: Executor,
    *,
    keep_low_quality: bool,
    evidence: bool = False,
    postpone_gallery: bool = False,
) -> tuple[Model, QualityReport]:
    """Train on the images that pass quality screening. Return the model and the exclusions, which are also logged.

    ``evidence`` is passed to `plan_training`, and ``postpone_gallery`` sets `TrainingPlan.postpones_gallery`.
    """
    # Planning reads nothing, so bad options and a small budget are rejected before the first pass.
    plan = plan_training(options, samples, labels, executor, evidence)
    screening = screen_training_set(samples, labels, executor, keep_all=keep_low_quality)
    screening.report.log_warnings()
    if screening.report.images:
        samples, labels = screening.select_samples(samples, labels)
        plan = plan_training(options, samples, labels, executor, evidence)
    model = execute_plan(replace(plan, postpones_gallery=postpone_gallery), options, executor)
    return replace(model, quality_limits=screening.limits), screening.report
