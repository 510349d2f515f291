import sys

import pytest

from suite.common.errors import ConfigError
from suite.plugins.loading import call_by_keyword, check_spec, load


def test_files_of_one_name_stay_apart_and_hide_no_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = ["a/same_name.py", "b/same_name.py", "c/json.py", "d/v1.2.py"]
    for name in names:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"import json\nvalue = [json.loads('1'), {name!r}]")
    assert [load("key", f"{tmp_path}/{name}:value") for name in names] == [[1, name] for name in names]
    assert load("key", f"{tmp_path}/c/json.py:value") is load("key", f"{tmp_path}/c/json.py:value")


def test_a_function_gets_only_the_names_that_it_declares():
    async def some(a, *, c=0):
        return a, c

    assert call_by_keyword(some, dict(a=1, b=2)) == (1, 0)
    assert call_by_keyword(lambda a, **rest: rest, dict(a=1, b=2)) == {"b": 2}


@pytest.mark.parametrize("spec", ["mine.py", ":name", "mine.py:two words"])
def test_a_spec_of_another_form_is_refused(spec):
    with pytest.raises(ConfigError, match="`environment` has .* Write file.py:class or module:class"):
        check_spec("environment", spec, "class")
