"""Decides which samples each step and each rank gets, and loads them."""
