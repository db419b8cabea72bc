"""Audits, their result types and verdicts, and model selection."""
