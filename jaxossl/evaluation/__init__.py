"""Scored images and their metrics."""
