# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t kerndex:cpu .
#   docker build -f docker/Dockerfile --target cuda -t kerndex:cuda .
ARG BASE=debian:13-slim

FROM ${BASE} AS base
# libseccomp confines workers. Kernels in C++ or with OpenMP need the other two.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 libseccomp2 libgomp1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build-cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-pip ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv --without-pip /opt/kerndex
WORKDIR /source
COPY . .
# Such as --build-arg EXTRAS=[ray].
ARG EXTRAS=""
RUN pip --python /opt/kerndex install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM build-cpu AS build-cuda
RUN pip --python /opt/kerndex install --no-cache-dir --constraint constraints.txt ".[cuda]"

FROM base AS runtime
RUN useradd --uid 10001 --no-create-home --home-dir /var/cache/kerndex kerndex \
    && install -d -o kerndex -g kerndex /registry /var/cache/kerndex
# The server's private copy of a read-only registry goes to TMPDIR.
ENV PATH=/opt/kerndex/bin:$PATH TMPDIR=/var/cache/kerndex
VOLUME /var/cache/kerndex
USER 10001
WORKDIR /registry
EXPOSE 8470
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python3", "-ISc", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["kerndex"]
CMD ["serve", "kernels.kdx", "--host", "0.0.0.0"]

# It needs no CUDA toolkit: NVIDIA's container runtime brings the driver, and these tell it to.
FROM runtime AS cuda
COPY --from=build-cuda /opt/kerndex /opt/kerndex
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute

FROM runtime AS cpu
COPY --from=build-cpu /opt/kerndex /opt/kerndex
