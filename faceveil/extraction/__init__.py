"""Template extraction from photos: face detection, alignment, backbones and inference engines."""
