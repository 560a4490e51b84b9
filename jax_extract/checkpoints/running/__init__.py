"""Running the layers of a checkpoint as a black box, and folding their true weights."""
