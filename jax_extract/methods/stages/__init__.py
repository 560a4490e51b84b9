"""The stages that unmixing and isolation by value share."""
