"""`FaceSet`, the versioned store of labeled samples: its schema, reading, writing, editing and compaction."""
