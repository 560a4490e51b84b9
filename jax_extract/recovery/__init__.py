"""Driving a recovery: choosing methods, running each one, and checking what it returns."""
