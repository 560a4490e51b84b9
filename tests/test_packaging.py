import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from support import finish, start_python


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import jax_extract.cli, jax_extract_models
assert all(module.__file__.startswith(sys.path[0]) for module in (jax_extract, jax_extract_models))
jax_extract.cli.main()
"""
    assert "Recovered" in finish(start_python(code, tmp_path / "site", "demo"))
