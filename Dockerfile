# docker build --target cpu -t latentserve .
# docker build --target gpu -t latentserve:gpu .

# Any Debian image whose `python` is 3.11 or later, with venv.
ARG BASE=python:3.12-slim-bookworm

FROM $BASE AS build
ENV PATH=/opt/latentserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python -m venv /opt/latentserve
COPY constraints.txt ./

# torch comes first, so that a change to the source does not download it again. PyPI's build brings all of CUDA.
FROM build AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" --no-deps torch
COPY . .
RUN pip install --constraint constraints.txt .

FROM build AS build-gpu
RUN pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt . && pip install --no-deps triton==3.9.0

FROM $BASE AS runtime
RUN useradd --uid 10001 --no-create-home --home-dir /cache latentserve && install -d -o 10001 -g 0 -m 775 /cache
ENV PATH=/opt/latentserve/bin:$PATH HOME=/cache LATENTSERVE_CACHE_DIR=/cache LATENTSERVE_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-m", "latentserve.service.health_check"]
# With no shell in between, signals reach the server.
ENTRYPOINT ["latentserve"]
CMD ["serve"]

FROM runtime AS gpu
# Triton builds a launcher in C for each kernel. Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# With the interpreter off, a missing card or an old driver stops the start.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LATENTSERVE_ATTENTION_BACKEND=triton TRITON_INTERPRET=0
COPY --from=build-gpu /opt/latentserve /opt/latentserve
USER 10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/latentserve /opt/latentserve
USER 10001
