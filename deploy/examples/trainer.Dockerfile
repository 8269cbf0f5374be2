# The image of training-job.yaml: PyTorch and Feedline's client, without the server.
# From the repository's root: docker build -f deploy/examples/trainer.Dockerfile -t feedline:trainer .
FROM python:3.11-slim-trixie AS trainer
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/trainer
ENV PATH=/opt/trainer/bin:$PATH
RUN pip install torch
COPY client /source/
RUN pip install /source && pip check
COPY examples/train_pytorch.py /opt/examples/
# The user of Feedline's own image. PyTorch looks up its name, and keeps caches in its home.
RUN groupadd --gid 10001 feedline \
    && useradd --uid 10001 --gid 10001 --home-dir /var/cache/feedline --no-create-home --no-log-init feedline \
    && install --directory --owner 10001 --group 10001 /var/cache/feedline
ENV HOME=/var/cache/feedline PYTHONUNBUFFERED=1
# Some clusters mount the driver in /usr/local/nvidia without telling the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
