"""No alert rule lacks its cases, which `test_shipped.py` runs, or its row in the guide."""

import yaml

from tests.support.harness import ROOT

CASES = ROOT / "deploy/alerts_test.yml"


def alerts():
    groups = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def test_each_rule_has_a_case_in_which_it_fires_and_one_in_which_it_is_quiet():
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case["exp_alerts"])) for case in cases}
    assert covered == {(rule["alert"], fires) for rule in alerts() for fires in (True, False)}


def test_the_guide_gives_each_rule_with_its_severity_and_wait():
    guide = (ROOT / "docs/guides/monitoring.md").read_text()
    rows = [line.split(" | ")[:3] for line in guide.splitlines() if line.startswith("| `Instar")]
    wanted = [[f"| `{rule['alert']}`", rule["labels"]["severity"], rule.get("for", "at once")] for rule in alerts()]
    assert sorted(rows) == sorted(wanted)
