"""Image decoding, and face detection, alignment and description. This package does not depend on stores."""
