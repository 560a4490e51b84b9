import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from support import finish, start_python


def test_a_built_wheel_runs_and_holds_the_demos_checkpoints(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import jax_extract.cli, jax_extract_models
assert all(module.__file__.startswith(sys.path[0]) for module in (jax_extract, jax_extract_models))
assert jax_extract.extract
jax_extract.cli.main()
"""
    checkpoint = tmp_path / "site" / "jax_extract_models" / "checkpoints" / "attention"
    assert "attention" in finish(start_python(code, tmp_path / "site", "inspect", checkpoint))
