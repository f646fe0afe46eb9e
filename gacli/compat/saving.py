"""Private details of how Keras and TensorFlow write files."""

import errno
import os
from contextlib import AbstractContextManager

import tensorflow as tf
from keras.src.saving import saving_lib

from gacli.compat.variables import swapped


def saving_through_disk() -> AbstractContextManager[None]:
    """Keras would collect all the weights in memory, whenever the host seems to have room."""
    return swapped(saving_lib, "is_memory_sufficient", lambda model: False)


def as_os_error(error: tf.errors.OpError) -> OSError:
    """Recover the errno of a failed write, which TensorFlow reports as "<path>; <its text>"."""
    text = error.message.rpartition("; ")[2].strip()
    codes = (code for code in errno.errorcode if text.startswith(os.strerror(code)))
    code = next(codes, None)
    return OSError(code, os.strerror(code)) if code else OSError(errno.EIO, text)
