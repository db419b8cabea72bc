"""Dataset layouts, subject splits, verification pairs and synthetic faces."""
