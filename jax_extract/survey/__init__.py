"""What a black box is, measured by queries: before a method runs, and after one has failed."""
