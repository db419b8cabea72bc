"""Streaming readers and writers of templates in CSV, Parquet and JSON. Importing a module here imports pyarrow."""
