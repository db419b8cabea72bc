"""Backbone models and inference engines, which convert a face crop to an embedding."""
