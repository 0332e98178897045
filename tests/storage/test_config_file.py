"""Text is read as it was meant, whatever saved it."""

import pytest

from reverie.storage.config_file import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ['env = "/用户/环境.py:make"\n', "gamma = 0.9  # γ → 1\n", "seed = 1  # привет\n"])
def test_a_few_foreign_letters_are_not_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text
