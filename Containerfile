# The phdfs image, for Podman, Buildah or Docker. scripts/image builds it with none of them.
ARG BUILDER=rust:1.95-bookworm
FROM $BUILDER AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends libclang-dev busybox ca-certificates
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target \
    cargo build --locked --release -p phdfs --bin phdfs \
    && scripts/image-root target/release/phdfs /image

# scripts/image reads this stage too, so each instruction has one line and one value.
FROM scratch
COPY --from=build /image /
USER 10001:10001
ENV PATH=/usr/local/bin:/usr/bin
ENV HOME=/tmp
ENTRYPOINT ["phdfs"]
CMD ["--help"]
