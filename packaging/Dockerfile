# One image for `warmpath up`, the picker, the shim as a sidecar, and Envoy itself. From the root:
#
#   docker build --file packaging/Dockerfile --tag warmpath:0.1.0 .
#
# No test builds it. docs/how-to/install.md says what has been checked.

# Not a distroless one: the binary needs libgcc, and the pods' preStop hooks need bash and sleep.
ARG ENVOY_IMAGE=envoyproxy/envoy:v1.40.2

# The builder's glibc must be no newer than the runtime's. Bullseye has 2.31, and Envoy's
# Ubuntu 22.04 has 2.35.
FROM rust:1.95-bullseye AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    cargo build --release --locked --package warmpath

FROM ${ENVOY_IMAGE}
COPY --from=build /source/target/release/warmpath /usr/local/bin/warmpath
COPY LICENSE /usr/share/doc/warmpath/LICENSE
ENV ENVOY_BIN=/usr/local/bin/envoy
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Fails the build if the binary cannot run here.
RUN ["warmpath", "--version"]
EXPOSE 8080 9002 9003 9190
# In place of Envoy's script, which is there to give up root.
ENTRYPOINT ["warmpath"]
CMD ["--help"]
