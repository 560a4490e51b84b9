"""Recovery methods and their shared final check. They see an Oracle and nothing else."""
