"""Finds, compiles and loads the extension."""
