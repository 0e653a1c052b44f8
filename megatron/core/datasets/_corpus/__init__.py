"""Reads corpora as they are published: JSON lines, Parquet, Arrow and plain text, in files and folders."""
