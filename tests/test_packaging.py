"""The declared requirements allow only versions that install from wheels and run."""

import tomllib

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from jaxcnn.backend.versions import TESTED_JAX_VERSIONS
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
LOCKED_PACKAGES = tomllib.loads((ROOT / "uv.lock").read_text("utf-8"))["package"]


def is_version_allowed(name, version, platform="linux"):
    return all(
        version in requirement.specifier
        for requirement in map(Requirement, PROJECT["dependencies"])
        if requirement.name == name
        and (requirement.marker is None or requirement.marker.evaluate({"sys_platform": platform}))
    )


def get_wheel_tags(package):
    return {
        tag for wheel in package["wheels"] for tag in parse_wheel_filename(wheel["url"].split("/")[-1])[3]
    }


def test_supported_pythons_have_wheels_of_compiled_packages():
    pythons = {
        f"cp3{minor}" for minor in range(30) if f"3.{minor}" in SpecifierSet(PROJECT["requires-python"])
    }
    for name in ("grain", "onnxruntime", "simplejpeg", "array-record"):
        assert pythons <= {
            tag.interpreter
            for entry in LOCKED_PACKAGES
            if entry["name"] == name
            for tag in get_wheel_tags(entry)
        }


def test_opencv_requirement_has_macos_14_wheel():
    name = "opencv-python-headless"
    (package,) = (
        entry
        for entry in LOCKED_PACKAGES
        if entry["name"] == name and is_version_allowed(name, entry["version"], "darwin")
    )
    assert any(
        tag.platform.startswith(("macosx_13", "macosx_14")) and tag.platform.endswith("arm64")
        for tag in get_wheel_tags(package)
    )


def test_jax_is_pinned_to_tested_version():
    (requirement,) = (
        requirement for requirement in map(Requirement, PROJECT["dependencies"]) if requirement.name == "jax"
    )
    assert requirement.specifier == SpecifierSet(f"=={TESTED_JAX_VERSIONS[-1]}")
    assert {entry["version"] for entry in LOCKED_PACKAGES if entry["name"] in ("jax", "jaxlib")} == {
        TESTED_JAX_VERSIONS[-1]
    }


def test_typer_requirement_supports_literal_choices():
    assert (is_version_allowed("typer", "0.18.0"), is_version_allowed("typer", "0.19.0")) == (False, True)
