"""Detection of label errors, near-duplicates and unusable images in a face set. See docs/audit.md."""
