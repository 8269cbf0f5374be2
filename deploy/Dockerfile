# From the repository's root: docker build -f deploy/Dockerfile --target cpu -t feedline:cpu .
# docs/operations/containers.md says how to run it.

FROM python:3.11-slim-trixie AS interpreter
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH


FROM interpreter AS wheel
WORKDIR /source
COPY deploy/locks/build.lock ./
RUN pip install --no-deps --only-binary :all: --requirement build.lock
COPY . ./
RUN pip wheel --no-deps --no-build-isolation --check-build-dependencies --wheel-dir /wheel .


FROM interpreter AS dependencies
# A new named volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 10001 feedline \
    && useradd --uid 10001 --gid 10001 --home-dir /var/cache/feedline --no-create-home --no-log-init feedline \
    && install --directory --owner 10001 --group 10001 \
        /var/cache/feedline /var/lib/feedline /var/lib/feedline-tokens /run/feedline /data
COPY deploy/locks/cpu.lock /opt/feedline/share/
RUN pip install --no-deps --only-binary :all: --requirement /opt/feedline/share/cpu.lock
ENV HOME=/var/cache/feedline \
    NUMBA_CACHE_DIR=/var/cache/feedline/numba \
    CUPY_CACHE_DIR=/var/cache/feedline/cupy \
    PYTHONUNBUFFERED=1
ENTRYPOINT ["feedline"]


# The CUDA toolkit comes as wheels, and the container runtime adds the host's driver.
FROM dependencies AS cuda
COPY deploy/locks/cuda.lock /opt/feedline/share/
RUN pip install --no-deps --only-binary :all: --requirement /opt/feedline/share/cuda.lock
COPY --from=wheel /wheel /opt/feedline/share/
RUN pip install --no-deps /opt/feedline/share/feedline-*.whl && pip check
# NVIDIA_VISIBLE_DEVICES stays unset, so that a container sees only the GPUs that it was given.
# Some clusters mount the driver in /usr/local/nvidia without telling the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001


# Last, so that it is the default.
FROM dependencies AS cpu
COPY --from=wheel /wheel /opt/feedline/share/
RUN pip install --no-deps /opt/feedline/share/feedline-*.whl && pip check
USER 10001:10001
