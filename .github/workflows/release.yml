# A tag such as v0.2.0 builds and tests the packages and the images, and attaches them to a release.
# Started by hand, it stops before the release, and leaves the files as the run's artifacts.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
    steps:
      - uses: actions/checkout@v6
      - name: Read the version, which a tag must match
        id: read
        run: |
          version=$(sed -n 's/^project(kvrelay VERSION \([0-9.]*\) .*/\1/p' CMakeLists.txt)
          if [[ $GITHUB_REF_TYPE == tag && $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but CMakeLists.txt says $version"
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"

  test:
    needs: version
    runs-on: ubuntu-24.04
    container:
      image: debian:12
      options: --privileged # The sanitizers need fixed addresses.
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$PWD"
      - run: scripts/test

  packages:
    needs: version
    runs-on: ubuntu-24.04
    container:
      image: debian:12 # A newer distribution's libraries would need more than glibc 2.34.
      options: --privileged # The tests run debootstrap and bubblewrap.
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$PWD"
      - name: Install micromamba, with which the tests fetch glibc 2.34
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - name: Install the CUDA toolkit
        run: |
          scripts/lib/install-cuda.sh /usr/local/cuda
          echo /usr/local/cuda/bin >>"$GITHUB_PATH"
      - name: Build
        run: |
          scripts/package deb wheel portable
          # A build leaves out a back end whose headers it cannot find.
          build/dist/bin/kvrelay --version | grep 'cuda nccl'
      - name: Test, with no test skipped
        run: |
          build/dist/bin/kvrelay pull HuggingFaceTB/SmolLM2-135M-Instruct
          tests/deploy/run -k 'test_floor or test_packages or test_portable' --junitxml=build/tests.xml
          grep -q ' skipped="0"' build/tests.xml
      - uses: actions/upload-artifact@v6
        with:
          name: packages
          path: build/packages/*
          if-no-files-found: error

  image:
    needs: version
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - { target: cpu, suffix: "" }
          - { target: cuda, suffix: -cuda }
    env:
      TARGET: ${{ matrix.target }}
      IMAGE: kvrelay:${{ needs.version.outputs.version }}${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v6
      - name: Make room for NVIDIA's images
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: |
          docker build -f deploy/Dockerfile --target "$TARGET" -t "$IMAGE" \
            --build-arg "KVRELAY_COMMIT=${GITHUB_SHA::12}" .
      - name: Answer a prompt through the pair
        timeout-minutes: 5
        run: |
          docker run --rm --network none "$IMAGE" bash -ec '
            coproc up { exec kvrelay up /usr/share/kvrelay/models/tiny; }
            read -r <&"${up[0]}"
            kvrelay generate "Once upon a time" --max-tokens 8 --json
          ' | jq -e '.usage.remote_tokens > 0'
      - name: Save
        run: docker save "$IMAGE" | zstd -T0 -15 -o "${IMAGE/:/-}-image.tar.zst"
      - uses: actions/upload-artifact@v6
        with:
          name: image-${{ matrix.target }}
          path: "*-image.tar.zst"
          compression-level: 0
          if-no-files-found: error

  release:
    if: github.event_name == 'push'
    needs: [test, packages, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - name: Attach the files to a release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum kvrelay* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes kvrelay* SHA256SUMS
