import re
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers import ROOT


def test_each_floor_is_the_version_that_make_test_floors_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("peft", "onnx", "examples"))
    pinned = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints-floors.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, sum(extras, project["dependencies"])):
        (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        assert Version(pinned[requirement.name.replace("-", "_")]) == Version(floor), requirement
