"""The lowercase methods, which pickle."""
