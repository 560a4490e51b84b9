"""x"""
def sweep() -> None:
    """x"""
