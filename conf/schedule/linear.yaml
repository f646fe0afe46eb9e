# Linear decay to 0 over the whole run.
name: linear
