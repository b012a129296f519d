import re

from tests.helpers import ROOT, runs_in_ci


def test_each_fault_in_the_docs_names_tests_that_exist_and_run_in_ci():
    table = (ROOT / "docs/testing.md").read_text("utf-8").partition("| Fault |")[2]
    rows = [re.findall(r"`([\w/.]+::\w+)`", line) for line in table.splitlines()[2:] if line.startswith("|")]
    assert len(rows) >= 24 and all(rows)
    assert [test for row in rows for test in row if not runs_in_ci(test)] == []
