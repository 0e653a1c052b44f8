"""Draws runs as one HTML page."""
