"""Durable, checksummed storage on disk or S3, for face sets and models alike. See docs/formats.md."""
