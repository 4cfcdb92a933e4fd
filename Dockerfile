# docker build --target cpu .     (the default; it serves only `fast`, and has no PyTorch)
# docker build --target cuda .    (every model; PyTorch brings CUDA, and the host the driver)
# The server listens on every interface, so it needs GATRACK_TOKENS or another form of access.
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 GATRACK_HOST=0.0.0.0
RUN useradd --uid 10001 --create-home gatrack && install -d -o gatrack /home/gatrack/.cache
WORKDIR /home/gatrack
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=8s --start-period=60s \
    CMD ["python", "-m", "gatrack_server.healthcheck"]
ENTRYPOINT ["gatrack"]
CMD ["serve"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS cuda
# Training compiles its kernels, which takes C and C++ compilers.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
RUN --mount=source=constraints.txt,target=/constraints.txt pip install -r /constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[accurate]"
ENV GATRACK_DEVICE=cuda
USER 10001

FROM base AS cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[server]"
USER 10001
