from harness.core.figures import digits, interval, percent, prefixed, times
from harness.report.formats import csv_text, markdown_table


def test_a_spreadsheet_gets_no_formula_and_numbers_stay_numbers():
    text = csv_text(["a", "b", "c"], [["=1+1", " @x", -1.5], ["a,b", None, "-"]])
    assert text == "a,b,c\n'=1+1,' @x,-1.5\n\"a,b\",,'-\n"


def test_markdown_gets_no_markup():
    assert markdown_table(["h"], [["a|<b>\n_c_ max_autotune"]]).endswith(
        r"| a\|\<b\> \_c\_ max_autotune |"
    )


def test_a_headroom_never_rounds_into_the_next_tier():
    assert [times(x) for x in (1.999, 2, 9.999, 1.15)] == ["1.99×", "2.00×", "9.99×", "1.15×"]


def test_figures():
    assert [digits(x) for x in (333.46, 12919.2, 0.5, None)] == ["333.5", "12,919", "0.5000", ""]
    assert prefixed(3.22e12, "B/s") == "3.22 TB/s"


def test_a_small_ratio_or_share_does_not_read_as_none_and_nearly_all_not_as_all():
    assert [times(e) for e in (0.000748, 0.0999, 0.1)] == ["0.00074×", "0.099×", "0.10×"]
    assert interval(0.00041, 1.5) == "95% interval 0.00041 to 1.50"
    shares = [percent(e) for e in (0, 0.004, 45.4, 100 * 249 / 250, 99.99, 100)]
    assert shares == ["0%", "0.004%", "45%", "99.6%", "99.9%", "100%"]
