import pytest

from kvgate import CellResult, CheckResult

ASSERTIONS = {
    "effect": ["assert_no_worse_than_reference", "assert_no_worse_than_control"],
    "outlier": ["assert_no_worse_than_reference"],
    "regression": ["assert_no_worse_than_baseline"],
    "absolute": ["assert_no_worse_than_baseline"],
    "leak": ["assert_no_leak"],
    "hit": ["assert_prefix_cache_hits"],
    "identity": ["assert_identity_holds"],
    "ledger": ["assert_ledgers_agree"],
}
EVERY = {name for name in dir(CellResult) if name.startswith("assert_")}


def failing(verdict, **verdicts):
    """Return the assertions that fail on a cell with these checks."""
    known = {"against": "auto", "items": 9, "difference": -0.5, "margin": 0.1}
    checks = [CheckResult(name=name, verdict=each, **known) for name, each in verdicts.items()]
    names = {"gate": "g", "cell": "c", "arm": "a", "reference": "auto"}
    result = CellResult(**names, verdict=verdict, checks=checks)
    failed = set()
    for name in EVERY:
        try:
            getattr(result, name)()
        except pytest.fail.Exception:
            failed.add(name)
    return failed


@pytest.mark.parametrize("verdict", ["fail", "inconclusive"])
@pytest.mark.parametrize("red", ASSERTIONS)
def test_each_fails_on_its_own_checks_alone(red, verdict):
    checks = dict.fromkeys(ASSERTIONS, "pass") | {red: verdict}
    assert failing(verdict, **checks) == {*ASSERTIONS[red], "assert_passed"}


def test_an_invalid_measurement_proves_no_claim():
    assert failing("error") == EVERY
    assert failing("pass", effect="pass") == set()
