# For clients in the cluster, such as backup jobs. API servers dial etcd directly.
apiVersion: v1
kind: Service
metadata:
  name: kube-etcd
  namespace: kube-system
  labels:
    k8s-app: etcd
spec:
  clusterIP: "10.3.0.15"
  selector:
    tier: control-plane
    k8s-app: etcd
  ports:
  - {name: client, port: 2379, protocol: TCP}
