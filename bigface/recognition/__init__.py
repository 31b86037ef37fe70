"""Face recognition on top of the estimators: training, the gallery, calibration, matching and stored models."""
