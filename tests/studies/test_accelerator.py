import pytest

import metabayes_jax as mb
from experiments import accelerator
from experiments.speed.harness import Contender, Trial


def test_every_method_has_a_case():
    exported = [getattr(module, name) for module in (mb, mb.baselines) for name in module.__all__]
    methods = {x.__name__ for x in exported if isinstance(x, type) and issubclass(x, mb.Method)}
    assert methods - {"Method"} == accelerator.cases().keys()


def test_only_our_own_work_is_timed_and_an_error_loses_no_other_time():
    assert not any(contender.needs for contender in accelerator.largest().values())
    runs = {"fails": lambda: 1 / 0, "works": int}
    contenders = {k: Contender(k, lambda _, run=run: Trial(run)) for k, run in runs.items()}
    found = accelerator.timings(contenders, deadline=float("inf"))
    assert "ZeroDivision" in found.loc["fails", "error"] and found.loc["works"].notna().all()


@pytest.mark.slow
def test_the_quick_run_checks_one_method_and_a_late_one_is_not_run(tmp_path):
    assert accelerator.main(["--quick", "--out", str(tmp_path)])["check"].tolist() == ["passed"]
    assert accelerator.checks(["MAML"], deadline=0)["check"].tolist() == ["not run"]
