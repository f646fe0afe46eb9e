# docker build -t gacli .                         for NVIDIA GPUs
# docker build -t gacli:cpu --build-arg GPU=0 .   small, for CPUs

ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
ARG GPU=1

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/gacli

# Dependencies come first, so that a change to the source reuses their layer.
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/venv \
    && python3 -c "import sys, tomllib; \
print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" \
        <pyproject.toml >requirements.txt \
    && case "$GPU-$(uname -m)" in \
        1-*) sed -i 's/^tensorflow>/tensorflow[and-cuda]>/' requirements.txt ;; \
        0-x86_64) sed -Ei 's/^tensorflow([>=])/tensorflow-cpu\1/' requirements.txt constraints.txt ;; \
        0-*) ;; \
        *) echo "GPU must be 1 or 0, not '$GPU'." >&2; exit 2 ;; \
    esac \
    && /opt/venv/bin/pip install --no-cache-dir --compile --constraint constraints.txt \
        --requirement requirements.txt \
    # TensorFlow finds most of its CUDA wheels by itself, but not NVRTC or NVSHMEM.
    && find /opt/venv -type d -path '*/site-packages/nvidia/*/lib' >/etc/ld.so.conf.d/wheels.conf \
    && ldconfig

COPY . .
# The folders are open to all, as /tmp is, so that any `--user` can write to them.
RUN /opt/venv/bin/pip install --no-cache-dir --compile --no-deps . \
    && useradd --uid 1000 --home-dir /tmp gacli \
    && install -d -m 1777 /outputs /state /tensorflow_datasets /work

# In the GPU image, a forgotten `--gpus all` is an error and not a run that takes a week.
ENV GACLI_REQUIRE_GPU=$GPU NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to search there.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# HOME and USER are set because a `--user` may have no entry in /etc/passwd.
ENV GACLI_OUTPUTS=/outputs TFDS_DATA_DIR=/tensorflow_datasets HOME=/tmp USER=gacli \
    XDG_STATE_HOME=/state PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["gacli"]
CMD ["--help"]
