import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from gacli.compat.cuda import LIBRARIES

ASK = "import json; from gacli.compat import cuda; print(json.dumps(cuda.loadable_libraries()))"


def ask(folder):
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, "-c", ASK], env=environment))


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs a CUDA build"
)
def test_the_loader_tells_a_library_that_loads_from_one_that_does_not(tmp_path):
    # Any shared library will do, and LD_LIBRARY_PATH comes before the real ones.
    (tmp_path / "libcudart.so.12").symlink_to(np.random._common.__file__)
    (tmp_path / "libcudnn.so.9").write_text("not a library")
    answer = ask(tmp_path)
    assert list(answer) == list(LIBRARIES)
    assert answer["cudart"] and not answer["cudnn"]
