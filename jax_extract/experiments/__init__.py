"""Many trials at once: sweeps over methods and defences, and jitted interpolation trials."""
