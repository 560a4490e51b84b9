"""`python -m jax_extract` is the `jax-extract` command."""

from jax_extract.cli import main

if __name__ == "__main__":
    main()
