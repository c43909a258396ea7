name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-long]
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: ./.github/actions/make-room
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make setup setup-0.35
      - name: Test
        # The sandbox needs root, and the operator's pod reads the checkout as another user.
        run: |
          chmod o+rx "$HOME"
          sudo env "PATH=$PATH" CI=true make ${{ matrix.target }}

  versions:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Check that the tag is the version of every part
        run: |
          says() { grep -qxF "$1" "$2" || { echo "::error file=$2::expected the line: $1"; exit 1; }; }
          version=${GITHUB_REF_NAME#v}
          says "version = \"$version\"" pyproject.toml
          says "version = \"$version\"" images/plugin/pyproject.toml
          says "version: $version" charts/afd-operator/Chart.yaml
          says "appVersion: $version" charts/afd-operator/Chart.yaml

  images:
    needs: [test, versions]
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    strategy:
      fail-fast: false
      matrix:
        image: [operator, cuda, ascend, cpu]
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: ./.github/actions/make-room
      - name: Build and push
        env:
          IMAGE: ${{ matrix.image }}
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          make images REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" IMAGES="$IMAGE" PUSH=1 \
            BUILD_FLAGS="--label org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"

  # Last, so that a published chart never names an image that is missing.
  chart:
    needs: images
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Package
        run: |
          sed -i "s|^registry: .*|registry: ghcr.io/${GITHUB_REPOSITORY_OWNER,,}|" \
            charts/afd-operator/values.yaml
          helm lint charts/afd-operator
          helm package charts/afd-operator --destination dist
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push dist/*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
