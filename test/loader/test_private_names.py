"""A library that lacks a private name is told apart from one that fails to import."""

import pytest

from datapipes._errors.private_names import check_private_names


@pytest.mark.parametrize(
    ("code", "error"),
    [("import no_such_dependency", ImportError), ("int.no_such_dependency", AttributeError)],
)
def test_a_failed_import_raises_its_own_error(tmp_path, monkeypatch, code, error):
    (tmp_path / "broken_library.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match="no_such_dependency"):
        check_private_names("json", "here", "broken_library:name")


@pytest.mark.parametrize("path", ["json.gone:name", "json.gone.deeper:name", "json:JSONDecoder.gone"])
def test_a_missing_module_or_attribute_is_named(path):
    with pytest.raises(RuntimeError, match=f"lacks {path}"):
        check_private_names("json", "here", "json:JSONDecoder.decode", path)
