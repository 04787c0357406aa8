"""Drawings, tables and HTML reports."""
