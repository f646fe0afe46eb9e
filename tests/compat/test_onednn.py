import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a build of TensorFlow with oneDNN")
@pytest.mark.parametrize(("value", "answer"), [("0", "False"), ("1", "True")])
def test_onednn_follows_its_variable(value, answer):
    ask = "from gacli.compat.runtime import uses_onednn; print(uses_onednn())"
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": value}
    output = subprocess.check_output([sys.executable, "-c", ask], env=environment, text=True)
    assert output.strip() == answer
