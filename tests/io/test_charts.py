import pytest

from qrt.io.charts import save_chart


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name, start", [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_a_chart_has_its_names_format_whatever_its_script(name, start, tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure((1, 1))
    figure.suptitle("花.tflite")
    save_chart(tmp_path / name, figure)
    assert (tmp_path / name).read_bytes().startswith(start)
