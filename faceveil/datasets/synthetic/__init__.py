"""Procedurally generated face images for the sample project and the tests."""
