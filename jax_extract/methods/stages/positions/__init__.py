"""How scores depend on distance: rotary positions, biases, and a bound on any slow drift."""
