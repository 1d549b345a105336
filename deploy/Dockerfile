# From the repository's root, with the target `cpu` or `cuda`:
#
#   docker build -f deploy/Dockerfile --target cpu -t kvrelay:0.2.0 \
#     --build-arg KVRELAY_COMMIT="$(git rev-parse --short=12 HEAD)" .
#
# Sessions are kept in the volume /var/lib/kvrelay, apart from the model cache in the user's home.

ARG CPU_IMAGE=debian:12-slim
ARG CUDA_BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-runtime-ubuntu24.04

FROM ${CUDA_BUILD_IMAGE} AS cuda-build
ARG KVRELAY_COMMIT
COPY . /src
RUN --mount=type=cache,target=/root/.cache/ccache /src/scripts/package deb
# A build leaves out a back end whose headers it cannot find.
RUN /src/build/dist/bin/kvrelay --version | grep 'cuda nccl'

FROM ${CUDA_IMAGE} AS cuda
RUN --mount=type=bind,from=cuda-build,source=/src,target=/src /src/scripts/lib/set-up-image.sh
USER 10001:10001
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/kvrelay
# NVIDIA's prints a banner before every command.
ENTRYPOINT []
CMD ["kvrelay", "--help"]

FROM ${CPU_IMAGE} AS cpu-build
ARG KVRELAY_COMMIT
COPY . /src
RUN --mount=type=cache,target=/root/.cache/ccache /src/scripts/package deb

FROM ${CPU_IMAGE} AS cpu
RUN --mount=type=bind,from=cpu-build,source=/src,target=/src /src/scripts/lib/set-up-image.sh
USER 10001:10001
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/kvrelay
CMD ["kvrelay", "--help"]
