"""The value maps: their span along each direction, then all in one mixture, then unmixed."""
