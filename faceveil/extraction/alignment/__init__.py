"""Face detection and alignment, which convert a photo to a 112×112 crop."""
