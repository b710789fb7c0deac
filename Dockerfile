FROM python:3.15-slim-trixie
SHELL ["/bin/bash", "-o", "pipefail", "-c"]

# DVC needs git. Debian drops superseded versions, so a pinned one would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.14.1 \
    && useradd --uid 1000 --create-home fairderm \
    && install --directory --owner fairderm /study

ENV UV_PROJECT_ENVIRONMENT=/opt/venv \
    VIRTUAL_ENV=/opt/venv \
    UV_NO_CACHE=1 \
    PATH=/opt/venv/bin:$PATH

WORKDIR /opt/fairderm
COPY pyproject.toml uv.lock ./

# uv.lock pins the CUDA build of torch. DEVICE=cpu installs the CPU build of the same version.
ARG DEVICE=cpu
RUN case "$DEVICE" in \
    cuda) uv sync --locked --no-dev --no-install-project ;; \
    cpu) uv export --locked --no-dev --no-emit-project --no-hashes > locked.txt \
        && sed -nE 's/^((torch|triton|nvidia-|cuda-)[^=]*)==.*/--no-install-package=\1/p' locked.txt \
            | xargs uv sync --locked --no-dev --no-install-project \
        && uv pip install --torch-backend cpu --no-deps --constraint locked.txt torch torchvision ;; \
    *) echo "DEVICE is $DEVICE; expected cpu or cuda." >&2; exit 1 ;; \
    esac

COPY . .
RUN uv pip install --no-deps .

# A UID from `docker run --user` has no passwd entry, so set USER and a writable HOME.
ENV USER=fairderm \
    HOME=/tmp \
    MLFLOW_DISABLE_TELEMETRY=true \
    DVC_NO_ANALYTICS=1
USER 1000
WORKDIR /study

# Create the demo study. A volume mounted at /study replaces it.
RUN fairderm init .
CMD ["dvc", "repro"]
