"""Private access to how TensorFlow runs a graph: its loops, its kind of device, and oneDNN."""

from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2
from tensorflow.python.util import _pywrap_util_port

from gacli.compat.variables import swapped


def bodies_as_functions() -> AbstractContextManager[None]:
    """Keep the bodies that are traced within the block as functions, which run on one device.

    Otherwise they are merged into the graph, with six more nodes for each variable in each loop.
    """
    return swapped(control_flow_util_v2, "_DISABLE_LOWER_USING_SWITCH_MERGE", True)


def runs_on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def uses_onednn() -> bool:
    """Whether TensorFlow runs oneDNN's kernels, which depends on the CPU and on a variable."""
    return _pywrap_util_port.IsMklEnabled()
