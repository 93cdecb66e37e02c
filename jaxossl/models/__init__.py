"""Linen backbones and heads."""
