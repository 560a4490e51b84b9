"""The result of an extraction: its type, its file format and its reports."""
