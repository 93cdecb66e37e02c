"""Metrics, reports and study tables."""
