name: release
on:
  push: {tags: ["v*"]}
permissions: {contents: read}
jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions: {contents: write}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: ./.github/actions/tools
    - name: The tag names the crate's version
      run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
    - run: sudo --preserve-env env "PATH=$PATH" hack/dist
    - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md dist/release/*
      env:
        GH_TOKEN: ${{ github.token }}
