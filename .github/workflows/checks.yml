name: checks
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}
concurrency: {group: "checks-${{ github.ref }}", cancel-in-progress: true}
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: ./.github/actions/tools
    # The lab's disks are Debian's.
    - run: sudo hack/need apt debian-archive-keyring
    - run: sudo --preserve-env env "PATH=$PATH" hack/test
