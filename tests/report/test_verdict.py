"""The lines that end a job."""

from hvdrl.report.speed import Spent
from hvdrl.report.verdict import Scale, lines


def spent(communicating=0.0, waiting=(0.0, 0.0)):
    return Spent(100.0, 5000, 640_000, communicating, dict(enumerate(waiting)))


def test_a_job_that_scales():
    scales = {"actor": Scale(40, True), "critic": Scale(9, False)}
    assert lines(spent(10, (4, 2)), 2, 7, scales) == {
        "done": "5,000 updates in 100 s, 50 a second, on 6,400 samples a second",
        "one model": "the 2 ranks had equal trained parameters and optimizer state after each of 7 checks",
        "time": "92% working, 5% communicating, 3% waiting",
        "more ranks": "the noise in the gradients of critic leaves room for about 9, so 2 can cut the steps by up to "
        "1.8 times",
    }


def test_each_waste_has_its_cause_and_fix():
    assert "50% communicating, 0% waiting. The steps are too short" in lines(spent(100), 2, 1, {})["time"]
    assert "40% waiting, most of all for rank 1" in lines(spent(0, (79, 1)), 2, 1, {})["time"]
    assert "about 1, so 2 add little" in lines(spent(), 2, 1, {"net": Scale(0.2, False)})["more ranks"]


def test_one_process_and_no_steps():
    assert (list(lines(spent(), 1, 0, {})), lines(Spent(), 2, 1, {})) == (["done"], {})
