from tools.operator_docs import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run: python -m tools.operator_docs"


def test_a_row_shows_the_types_of_the_input_that_it_names():
    assert "| `EMBEDDING_LOOKUP_SPARSE` (input 4) | ○ |  |  |  |  |  |  |  |  |  |\n" in page()
