import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).parent
SUITES = "Open Seek Create Mkdir Rename Delete GetFileStatus ContentSummary"


def test_hadoops_contract_holds_but_for_the_documented_exclusions(gateway, java, tmp_path):
    subprocess.run(["javac", "-proc:none", "-d", tmp_path, HERE / "Contract.java"], check=True)
    launcher = ["org.junit.platform.console.ConsoleLauncher", "execute", "--details=summary"]
    said = java(
        f"-Dgateway={gateway}",
        *launcher,
        "--select-class=Contract",
        f"--reports-dir={tmp_path}",
        CLASSPATH=f"{tmp_path}:{os.environ['CLASSPATH']}",
    )
    print(said.stdout, said.stderr)

    passed, others = set(), set()
    for case in ElementTree.parse(tmp_path / "TEST-junit-jupiter.xml").iter("testcase"):
        name = f"{case.get('classname').split('$')[1]}.{case.get('name').removesuffix('()')}"
        has_passed = all(case.find(tag) is None for tag in ["failure", "error", "skipped"])
        (passed if has_passed else others).add(name)
    docs = (HERE.parent / "docs/recipes/webhdfs.md").read_text()
    assert others == set(re.findall(r"`(\w+\.test\w+)`", docs))
    assert {name.split(".")[0] for name in passed} == set(SUITES.split())
    assert f"{len(passed)} of {len(passed | others)} tests pass" in docs
