"""The recovery methods, one folder each. They see a counted view of the black box and no more."""
