"""Finding the attention layers in a tree of arrays, as each code base saves them."""
