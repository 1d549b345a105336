"""The release workflow, as far as it can be checked away from GitHub."""

import pytest
import yaml
from support import CHART, need, run_tool

from harness.paths import ROOT
from harness.processes import run

WORKFLOW = ROOT / ".github/workflows/release.yml"


def test_actionlint_accepts_it():
    need("actionlint", "shellcheck")  # Without shellcheck, it would not look at the steps' scripts.
    run_tool("actionlint", WORKFLOW, cwd=ROOT)


@pytest.mark.parametrize(("suffix", "is_accepted"), [("", True), ("1", False)])
def test_a_tag_must_name_the_version_of_the_source(suffix, is_accepted, tmp_path):
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    script = yaml.safe_load(WORKFLOW.read_text())["jobs"]["version"]["steps"][-1]["run"]
    output = tmp_path / "output"
    output.touch()
    env = {"GITHUB_REF_TYPE": "tag", "GITHUB_REF_NAME": f"v{version}{suffix}"}
    result = run("bash", "-ec", script, env=env | {"GITHUB_OUTPUT": output}, cwd=ROOT)
    assert (result.returncode == 0) == is_accepted
    assert output.read_text() == (f"version={version}\n" if is_accepted else "")
