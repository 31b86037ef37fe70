"""Scheduled training: the job file, the runner, the validation gate, the model registry and erasure."""
