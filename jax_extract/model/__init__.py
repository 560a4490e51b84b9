"""The models that are recovered: how they are stored, evaluated and compared."""
