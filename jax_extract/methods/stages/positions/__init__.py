"""How scores depend on distance: a window, rotary positions, biases, and slow drift."""
