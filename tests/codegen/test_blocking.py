from tests.codegen.blocking import OUTPUT, generate


def test_the_blocking_api_is_up_to_date():
    assert OUTPUT.read_text() == generate(), "run: python -m tests.codegen.blocking"
