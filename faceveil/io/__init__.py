"""Reading and writing: tables, label joins, template files, atomic writes and downloads."""
