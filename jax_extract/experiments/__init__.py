"""Many trials at once, on targets whose weights the experimenter knows."""
