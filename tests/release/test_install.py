"""The package as others install it. These tests need uv and the package index."""

import os
import socket
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
import requests
import yaml

from tests.helpers import ROOT, write_experiment
from ton_pipeline.project import recipes

pytestmark = pytest.mark.slow
PLATFORMS = {"linux": "x86_64-manylinux_2_35", "macos": "aarch64-apple-darwin"}


def uv(*arguments):
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.check_output(["uv", *map(str, arguments)], cwd=ROOT, text=True, env=environment)


def assets_in_the_ui(ton, project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([ton, "ui", "--port", str(port)], cwd=project.root, stdout=subprocess.PIPE) as ui:
        try:
            assert b"The UI is at" in ui.stdout.readline()
            session, question = requests.Session(), {"query": "{ assetNodes { assetKey { path } } }"}
            session.trust_env = False
            for _ in range(60):
                reply = session.post(f"http://127.0.0.1:{port}/graphql", json=question, timeout=60).json()
                if found := reply["data"]["assetNodes"]:
                    return {"/".join(node["assetKey"]["path"]) for node in found}
                time.sleep(1)
        finally:
            ui.terminate()


@pytest.mark.parametrize("weights", [pytest.param("tiny", marks=pytest.mark.ci), "real"])
def test_the_wheel_is_whole_and_runs_smoke_outside_the_checkout(project, tmp_path_factory, tiny, weights):
    scratch = tmp_path_factory.mktemp("install")
    uv("build", "--quiet", "--out-dir", scratch)
    (wheel,) = scratch.glob("*.whl")
    sources = {
        Path(package, file.relative_to(ROOT / folder)).as_posix()
        for package, folder in {"ton_pipeline": "ton_pipeline", "ton_assets": "assets"}.items()
        for file in (ROOT / folder).rglob("[!.]*.*")
        if file.suffix != ".pyc"
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == sources

    uv("venv", "--quiet", scratch / "venv")
    uv("pip", "install", "--quiet", "--no-compile-bytecode", "--python", scratch / "venv", wheel)
    ton = scratch / "venv/bin/ton"
    if weights == "tiny":
        recipe = yaml.safe_load(recipes()["smoke"].read_text())
        write_experiment(project, recipe | {"model": str(tiny("talking")), "image": {"max_pixels": 4096}}, "smoke")
    assert "accuracy" in subprocess.check_output([ton, "run", "smoke"], cwd=project.root, text=True)
    assert project.report("smoke").exists()
    assert {"smoke/ton/grpo", "warehouse"} < assets_in_the_ui(ton, project)


@pytest.mark.parametrize("python", [pytest.param("3.11", marks=pytest.mark.ci), "3.12", "3.13"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_dependencies_resolve(platform, python):
    target = ["--python-version", python, "--python-platform", PLATFORMS[platform]]
    pins = uv("pip", "compile", "--quiet", "--all-extras", *target, "pyproject.toml")
    assert "\ntorch==" in pins
    assert ("\nvllm==" in pins) == (platform == "linux")
