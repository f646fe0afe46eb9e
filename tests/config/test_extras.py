import json
import shlex

import pytest

from gacli.config.extras import install_command


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "file:///my%20code/it%27s", "dir_info": {}}, ["/my code/it's[hub]"]),
        ({"url": "file:///code", "dir_info": {"editable": True}}, ["-e", "/code[hub]"]),
        ({"url": "file:///dist/gacli.whl", "archive_info": {}}, ["/dist/gacli.whl[hub]"]),
        ({"url": "https://a.example/gacli.whl"}, ["gacli[hub] @ https://a.example/gacli.whl"]),
        (
            {"url": "https://a.example/gacli", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["gacli[hub] @ git+https://a.example/gacli@abc"],
        ),
    ],
)
def test_an_extra_is_installed_from_where_gacli_came(tmp_path, monkeypatch, origin, arguments):
    record = tmp_path / "gacli-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: gacli\nVersion: 1.0\n")
    (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert shlex.split(install_command("hub")) == ["pip", "install", *arguments]
