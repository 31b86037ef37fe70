"""Importing faces from directories, archives, CSV lists and array files."""
