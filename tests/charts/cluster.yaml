network-provider: none
pod-cidr: 10.77.0.0/16
charts:
- name: three
  chart: ./app
  namespace: three
  values: {greeting: $(bootkube.service-cidr)}
  tolerations: [{operator: Exists}]
- name: net
  chart: ./net
  namespace: net-system
  values: {podCidr: $(bootkube.pod-cidr)}
  host-network: true
  tolerations: [{operator: Exists}]
  node-selector: {node-role.kubernetes.io/control-plane: ""}
- name: four
  chart: ./app
  namespace: four
  values: {greeting: $(bootkube.service-cidr)}
  tolerations: [{operator: Exists}]
