"""Job processes, restarts, sweeps, search and worker start-up. Never imports TensorFlow itself."""
