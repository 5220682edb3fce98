name: conformance
on:
  schedule: [{cron: "17 3 * * 1"}]
  workflow_dispatch:
permissions: {contents: read}
jobs:
  conformance:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: ./.github/actions/tools
    - run: hack/release
    - run: sudo env GOBIN=/usr/local/bin "$(command -v go)" install sigs.k8s.io/hydrophone@v0.7.0
    - name: Docker's rules would drop the pods' traffic
      run: sudo systemctl stop docker.socket docker && sudo iptables --policy FORWARD ACCEPT
    - run: sudo hack/conformance --wreck-this-machine results
    - if: failure()
      run: sudo install -d results && sudo dist/bootkube support --output results/support.tar.gz && sudo chmod -R a+rX results
    - if: always()
      uses: actions/upload-artifact@v4
      with: {name: conformance, path: results}
